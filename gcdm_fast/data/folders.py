"""Finding images, and their labels, in a folder of class folders."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from gcdm_fast import fields
from gcdm_fast.data.images import IMAGE_SUFFIXES
from gcdm_fast.files import StrPath

_JUNK_NAMES = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})


class ClassFolders:
    """The images under `root/<class>/`, at any depth, in sorted order.

    With `class_names`, a label is the folder's place in that list: folders may be missing, but an
    unknown one is an error. Without, the classes are the sorted folders. A folder that holds no
    image is not a class.
    """

    def __init__(self, root: StrPath, class_names: Sequence[str] | None = None) -> None:
        self.root = Path(root)
        folders = sorted(
            (_canonical(entry.name), images)
            for entry in _entries(root)
            if entry.is_dir() and (images := list(find_images(entry.path)))
        )
        if not folders:
            raise ValueError(f"{root} has no class folders with images, such as cat/1.jpg")
        if class_names is None:
            class_names = list(dict.fromkeys(name for name, _ in folders))
        self.class_names = fields.names("class_names", class_names)
        label_of = {_canonical(name): label for label, name in enumerate(self.class_names)}
        self.paths: list[str] = []
        self.labels: list[int] = []
        for name, images in folders:
            if name not in label_of:
                raise ValueError(
                    f"the folder {name!r} in {root} is not one of the {len(label_of)} known classes"
                )
            self.paths += images
            self.labels += [label_of[name]] * len(images)

    def __len__(self) -> int:
        return len(self.paths)


def find_images(folder: StrPath) -> Iterator[str]:
    """Yield the image files under `folder`, at any depth, in sorted order."""
    visited = set()  # Links can form a loop.

    def walk(folder: StrPath) -> Iterator[str]:
        visited.add(os.path.realpath(folder))
        for entry in _entries(folder):
            if _is_image(entry):
                yield entry.path
            elif entry.is_dir() and os.path.realpath(entry) not in visited:
                yield from walk(entry.path)

    return walk(folder)


def find_test_folder(data: StrPath) -> Path:
    """Return `data/test` or else `data/val` if it is a folder of class folders, or else `data`."""
    for split in (Path(data) / "test", Path(data) / "val"):
        if not split.is_dir():
            continue
        # With images of its own, it is a class of that name, or ImageNet's unlabelled test set.
        if not any(map(_is_image, _entries(split))) and any(find_images(split)):
            return split
    return Path(data)


def read_class_names(path: StrPath) -> tuple[str, ...]:
    """Read a UTF-8 file with one class name on each line, in label order."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not a UTF-8 text file of class names") from error
    return fields.names(str(path), [line.strip() for line in lines if line.strip()])


def _entries(folder: StrPath) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _JUNK_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name[entry.name.rfind(".") :].lower() in IMAGE_SUFFIXES and not entry.is_dir()


def _canonical(name: str) -> str:
    """macOS stores an accent apart from its letter; other systems join them."""
    return unicodedata.normalize("NFC", name)
