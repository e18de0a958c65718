"""Images and their labels, from a folder of class folders."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from gcdm_fast import fields
from gcdm_fast.data.images import read_image
from gcdm_fast.data.labelled import LabelledImages, canonical
from gcdm_fast.data.listing import find_images, subfolders, warn_of_unread
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath

_FINGERPRINT_BYTES = 4096
_COMPRESSED = (".jpg", ".jpeg", ".png", ".webp")


class ImageFiles(LabelledImages):
    """Files, given as (class, path), that are named by their paths from `root`."""

    def __init__(
        self,
        root: Path,
        place: Path,
        files: Sequence[tuple[str, str]],
        class_names: Sequence[str] | None,
    ) -> None:
        self.root, self.place = root, place
        if class_names is None:
            class_names = in_label_order(name for name, _ in files)
        super().__init__(str(place), class_names)
        kind = "folder" if isinstance(self, ClassFolders) else "label"
        self.labels = [self._label(name, kind) for name, _ in files]
        self._items = [path for _, path in files]

    @property
    def paths(self) -> list[str]:
        return self._items

    def read(self, index: int) -> Image.Image:
        return read_image(self.paths[index])

    def name(self, index: int) -> str:
        prefix = "" if self.root == Path() else str(self.root)
        inside = self.paths[index].removeprefix(prefix).removeprefix(os.sep)
        return canonical(inside.replace(os.sep, "/"))

    def fingerprint(self, index: int) -> bytes:
        with Path(self.paths[index]).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(0, size - _FINGERPRINT_BYTES) // 2)  # Headers are often all alike.
            return b"%d:" % size + file.read(_FINGERPRINT_BYTES)

    def content(self, index: int) -> bytes:
        path = self.paths[index]
        # Uncompressed drawings are often of one size, and blank in the middle.
        is_compressed = path.lower().endswith(_COMPRESSED)
        return self.fingerprint(index) if is_compressed else Path(path).read_bytes()


class ClassFolders(ImageFiles):
    """The images under `root/<class>/`, at any depth, in sorted order.

    With `class_names`, a label is the folder's place in that list: folders may be missing, but an
    unknown one is an error unless it is in `skip`. Without, the classes are the sorted folders, by
    value if all are numbers. A folder that holds no image is not a class.
    """

    def __init__(
        self, root: StrPath, class_names: Sequence[str] | None = None, skip: Collection[str] = ()
    ) -> None:
        skipped = set(map(canonical, skip))
        unread: list[str] = []
        folders = sorted(
            (name, images)
            for name, found in _walks(Path(root), unread)
            if name not in skipped and (images := list(found))
        )
        warn_of_unread(unread)
        if not folders:
            raise InputError(f"{root} has no class folders with images, such as cat/1.jpg")
        files = [(name, path) for name, images in folders for path in images]
        super().__init__(Path(root), Path(root), files, class_names)


def find_classes(root: StrPath) -> list[str]:
    """Return the names of the folders in `root` that hold an image, in label order."""
    return in_label_order(name for name, images in _walks(root) if any(images))


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def read_class_names(path: StrPath) -> tuple[str, ...]:
    """Read a UTF-8 file with one class name on each line, in label order."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not a UTF-8 text file of class names") from error
    return fields.names(str(path), [line.strip() for line in lines if line.strip()])


def _walks(root: StrPath, unread: list[str] | None = None) -> Iterator[tuple[str, Iterator[str]]]:
    """Each folder's name and images. A link into another class would give its images two labels."""
    folders = subfolders(root)
    classes = set(map(os.path.realpath, folders))
    for folder in folders:
        yield canonical(folder.name), find_images(folder, unread=unread, barred=classes)


def in_label_order(names: Iterable[str]) -> list[str]:
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(map(is_number, ordered)) else ordered
