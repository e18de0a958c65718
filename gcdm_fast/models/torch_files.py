"""Reads what `torch.save` wrote, and never runs code from it."""

import pickle
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

_ZIP_MAGIC, _OLD_MAGIC = b"PK\x03\x04", 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_torch_file(path: Path) -> Any:
    """On the CPU. A foreign or damaged file may raise any type of exception."""
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        file.seek(0)
        if not is_zip:
            return _read_old_format(file, path.stat().st_size)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(file, map_location="cpu", weights_only=True)


class _View(NamedTuple):
    """Stands for a tensor, so that the pickle never has one to work on."""

    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *fields: _View(*fields[: len(_View._fields)])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if module in ("torch", "torch.cuda") and name in _DTYPES:
            return name
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")

    def persistent_load(self, identity: Any) -> str:
        _, kind, key, _, _, part_of_another = identity
        if part_of_another is not None:
            raise pickle.UnpicklingError("a storage is a view of another")
        self.dtypes[str(key)] = _DTYPES[kind]
        return str(key)


def _read_old_format(file: IO[bytes], file_size: int) -> Any:
    """That of torch before 1.6, which the authors' files have. Torch 2.16 has no safe reader."""
    magic, _version, _system = (_Unpickler(file).load() for _ in range(3))
    if magic != _OLD_MAGIC:
        raise pickle.UnpicklingError("it was not written by torch")
    unpickler, storages = _Unpickler(file), {}
    content = unpickler.load()
    for key in _Unpickler(file).load():
        dtype, start = unpickler.dtypes[key], file.tell() + _COUNT_BYTES
        size = int.from_bytes(file.read(_COUNT_BYTES), "little") * dtype.itemsize
        if start + size > file_size:
            raise EOFError("it is cut off")
        data = bytearray(file.read(size))
        storages[key] = torch.frombuffer(data, dtype=dtype) if size else torch.empty(0, dtype=dtype)
    return _with_tensors(content, storages, depth=2)


def _with_tensors(content: Any, storages: dict[str, Tensor], depth: int) -> Any:
    """Only as deep as a checkpoint has its weights, since a pickle may nest without end."""
    if isinstance(content, _View):
        return storages[content.key].as_strided(content.shape, content.strides, content.offset)
    if isinstance(content, dict) and depth:
        items = dict.items(content)
        return {key: _with_tensors(value, storages, depth - 1) for key, value in items}
    return content
