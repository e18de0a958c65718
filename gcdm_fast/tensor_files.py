"""Safetensors files with one JSON description, and a checksum that shows damage to the tensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath, write_atomically

_CHECKSUM = "checksum"


class DamagedFileError(InputError):
    """The file is cut off, or its bytes are not those that were written."""


def write_tensors(
    path: StrPath, tensors: Mapping[str, Tensor], key: str, description: Mapping[str, Any]
) -> None:
    """Write atomically, with the description as the metadata entry `key`."""
    packed, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        # Safetensors refuses tensors that share memory, as tied weights do.
        packed[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    text = json.dumps({**description, _CHECKSUM: checksum(packed)})
    write_atomically(path, safetensors.torch.save(packed, {key: text}))


def read_tensors(path: Path, key: str) -> tuple[dict[str, Tensor], Any]:
    """The tensors, on the CPU, and the description, or None if the file has no such entry."""
    try:
        with safetensors.safe_open(path, framework="pt") as file, torch.device("cpu"):
            if key not in (file.metadata() or {}):
                return {}, None
            description = json.loads(file.metadata()[key])
            # Cloned, or the weights would stay mapped to a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, RecursionError, ValueError) as error:
        raise DamagedFileError("it is cut off or damaged") from error
    recorded = description.get(_CHECKSUM) if isinstance(description, dict) else None
    if recorded is not None and recorded != checksum(tensors):
        raise DamagedFileError("its weights are damaged, and no longer match their checksum")
    return tensors, description


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of the tensors' bytes, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].detach().cpu().contiguous().view(-1)
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()
