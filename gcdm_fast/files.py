"""Writing files so that none is replaced by mistake, and none is ever left half written."""

import os
import uuid
from pathlib import Path

from gcdm_fast.errors import InputError

StrPath = str | os.PathLike[str]


def check_writable(file: Path, overwrite: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder, where a file is to be written")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists; choose another `out`, or pass `overwrite`")
    if file.parent.exists() and not file.parent.is_dir():
        raise InputError(f"{file.parent} is not a folder")


def write_atomically(path: StrPath, content: bytes) -> None:
    """Replace `path` with `content` in one step, making its folder if need be."""
    path = Path(os.path.realpath(path))  # A link stays one, and what it names is replaced.
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`: its files ignore the umask, so nobody else could read the result.
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
