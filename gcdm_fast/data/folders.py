"""Finding images, and their labels, in a folder of class folders."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from PIL import Image

from gcdm_fast import fields
from gcdm_fast.data.images import IMAGE_SUFFIXES, read_image
from gcdm_fast.data.labelled import LabelledImages, canonical
from gcdm_fast.files import StrPath

_JUNK_NAMES = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
_FINGERPRINT_BYTES = 4096


class ClassFolders(LabelledImages):
    """The images under `root/<class>/`, at any depth, in sorted order.

    With `class_names`, a label is the folder's place in that list: folders may be missing, but an
    unknown one is an error unless it is in `skip`. Without, the classes are the sorted folders. A
    folder that holds no image is not a class.
    """

    def __init__(
        self, root: StrPath, class_names: Sequence[str] | None = None, skip: Collection[str] = ()
    ) -> None:
        self.root = Path(root)
        skipped = set(map(canonical, skip))
        folders = sorted(
            (canonical(entry.name), images)
            for entry in _entries(self.root)
            if entry.is_dir() and canonical(entry.name) not in skipped
            if (images := list(find_images(entry.path)))
        )
        if not folders:
            raise ValueError(f"{root} has no class folders with images, such as cat/1.jpg")
        if class_names is None:
            class_names = list(dict.fromkeys(name for name, _ in folders))
        super().__init__(str(self.root), class_names)
        for name, images in folders:
            self.labels += [self._label(name, "folder")] * len(images)
            self._items += images

    @property
    def paths(self) -> list[str]:
        return self._items

    def read(self, index: int) -> Image.Image:
        return read_image(self.paths[index])

    def name(self, index: int) -> str:
        inside = self.paths[index][len(self.source) :].removeprefix(os.sep)
        return canonical(inside.replace(os.sep, "/"))

    def fingerprint(self, index: int) -> bytes:
        with Path(self.paths[index]).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, size - _FINGERPRINT_BYTES) // 2)  # Headers are often all alike.
            return b"%d:" % size + file.read(_FINGERPRINT_BYTES)


def find_classes(root: StrPath) -> list[str]:
    """Return the sorted names of the folders in `root` that hold an image."""
    folders = (entry for entry in _entries(root) if entry.is_dir())
    return sorted({canonical(entry.name) for entry in folders if any(find_images(entry.path))})


def find_images(
    folder: StrPath, on_error: Callable[[OSError], None] | None = None
) -> Iterator[str]:
    """Yield the image files under `folder`, at any depth, in sorted order.

    A folder that cannot be listed raises, unless `on_error` is there to be told of it.
    """
    visited = set()  # Links can form a loop.

    def walk(folder: StrPath) -> Iterator[str]:
        visited.add(os.path.realpath(folder))
        try:
            entries = _entries(folder)
        except OSError as error:
            if on_error is None:
                raise
            return on_error(error)
        for entry in entries:
            if _is_image(entry):
                yield entry.path
            elif entry.is_dir() and os.path.realpath(entry) not in visited:
                yield from walk(entry.path)

    return walk(folder)


def find_test_folder(data: StrPath) -> Path:
    """Return `data/test` or else `data/val` if it is a folder of class folders, or else `data`."""
    return _find_split(data, "test", "val")


def find_validation_folder(data: StrPath) -> Path:
    """Return `data/val` if it is a folder of class folders, or else `data`."""
    return _find_split(data, "val")


def find_training_folder(data: StrPath) -> Path:
    """Return `data/train` if it is a folder of class folders, or else `data`."""
    return _find_split(data, "train")


def _find_split(data: StrPath, *names: str) -> Path:
    for split in (Path(data) / name for name in names):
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
    if entry.name[entry.name.rfind(".") :].lower() not in IMAGE_SUFFIXES:
        return False
    # Opening a pipe would wait for ever. A broken link is kept, so that it gets reported.
    return not entry.is_dir() and (entry.is_file() or entry.is_symlink())
