"""Finding the image files under a folder."""

import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from gcdm_fast.data.images import IMAGE_SUFFIXES
from gcdm_fast.files import StrPath

_JUNK_NAMES = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
_UNREAD_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".dcm", ".dicom", ".fits"}
    | {".eps", ".exr", ".hdr", ".jxl", ".jxr", ".pcx", ".psd", ".svg", ".tga", ".xcf"}
)


def find_images(
    folder: StrPath,
    on_error: Callable[[OSError], None] | None = None,
    *,
    unread: list[str] | None = None,
    barred: Collection[str] = (),
) -> Iterator[str]:
    """Yield the image files under `folder`, at any depth, in sorted order.

    Links are followed, but not upwards, nor into the `barred` real paths. A folder that cannot be
    listed raises, unless `on_error` is there to be told of it. Pictures in formats that cannot be
    read are added to `unread`.
    """
    visited = set()

    def walk(folder: StrPath, above: Sequence[str]) -> Iterator[str]:
        above = [*above, os.path.realpath(folder)]
        visited.add(above[-1])
        try:
            listed = entries(folder)
        except OSError as error:
            if on_error is None:
                raise
            return on_error(error)
        for entry in listed:
            if is_image(entry):
                yield entry.path
            elif _is_folder(entry):
                strays = entry.is_symlink() and _strays(entry, above, barred)
                if not strays and os.path.realpath(entry) not in visited:
                    yield from walk(entry.path, above)
            elif unread is not None and _suffix(entry) in _UNREAD_SUFFIXES:
                unread.append(entry.path)

    return walk(folder, [os.path.realpath(Path(folder).absolute().parent)])


def subfolders(root: StrPath) -> list[Path]:
    """Those in `root`, without links that lead upwards or into another of them."""
    folders = [entry for entry in entries(root) if _is_folder(entry)]
    real = {os.path.realpath(entry) for entry in folders if not entry.is_symlink()}
    above = [os.path.realpath(root)]
    return [Path(e) for e in folders if not (e.is_symlink() and _strays(e, above, real))]


def warn_of_unread(unread: Sequence[str]) -> None:
    if unread:
        warnings.warn(
            f"left out {len(unread):,} picture{'s' * (len(unread) > 1)} in formats that cannot be "
            f"read, such as {unread[0]}; convert them to PNG, JPEG or TIFF",
            stacklevel=3,
        )


def entries(folder: StrPath) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listed:
        kept = [e for e in listed if not e.name.startswith(".") and e.name not in _JUNK_NAMES]
    return sorted(kept, key=lambda entry: entry.name)


def is_image(entry: os.DirEntry[str]) -> bool:
    # Opening a pipe would wait for ever. A broken link is kept, so that it gets reported.
    is_named_so = _suffix(entry) in IMAGE_SUFFIXES
    return is_named_so and not _is_folder(entry) and (entry.is_symlink() or entry.is_file())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # The entry's own method raises on a circular link.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _strays(link: os.DirEntry[str], above: Sequence[str], barred: Collection[str]) -> bool:
    target = Path(os.path.realpath(link))
    if any(Path(folder).is_relative_to(target) for folder in above):
        return True
    return any(str(f) in barred and str(f) not in above for f in (target, *target.parents))


def _suffix(entry: os.DirEntry[str]) -> str:
    return entry.name[entry.name.rfind(".") :].lower()
