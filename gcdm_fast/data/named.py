"""The small data sets that torchvision reads and downloads."""

import sys
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gcdm_fast.data.labelled import LabelledImages
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath

NAMED_DATA_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}
DEFAULT_ROOT = Path("~/.cache/gcdm_fast")


class NamedImages(LabelledImages):
    """One of `NAMED_DATA_SETS`, downloaded into `root` unless it is there.

    Labels follow `class_names` and `skip` as in `ClassFolders`.
    """

    def __init__(
        self,
        name: str,
        root: StrPath | None = None,
        *,
        train: bool,
        class_names: Sequence[str] | None = None,
        skip: Collection[str] = (),
    ) -> None:
        stored = _open(name, Path(root or DEFAULT_ROOT).expanduser(), train)
        source = f"the {'training' if train else 'test'} set of {name}"
        super().__init__(source, stored.classes if class_names is None else class_names)
        self._pixels = np.asarray(stored.data)
        for row, target in enumerate(np.asarray(stored.targets).tolist()):
            if stored.classes[target] not in skip:
                self.labels.append(self._label(stored.classes[target], "class"))
                self._items.append(row)

    def read(self, index: int) -> Image.Image:
        return Image.fromarray(self._pixels[self._items[index]])

    def name(self, index: int) -> str:
        return f"#{self._items[index]}"

    def fingerprint(self, index: int) -> bytes:
        return bytes(self._pixels[self._items[index]].tobytes())


def _open(name: str, root: Path, train: bool) -> Any:
    from torchvision import datasets

    read = getattr(datasets, NAMED_DATA_SETS[name])
    with suppress(RuntimeError):  # How torchvision says that the files are absent or damaged.
        return read(root, train=train)
    try:
        with redirect_stdout(sys.stderr):
            return read(root, train=train, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        raise InputError(
            f"{name} is not in {root}, and cannot be downloaded there: {error}"
        ) from error
