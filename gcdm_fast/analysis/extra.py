"""The libraries that draw and explain are optional, and are checked before slow work starts."""

from importlib.util import find_spec

from gcdm_fast.errors import InputError


def require(purpose: str, *packages: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise InputError(
            f"{purpose} needs {' and '.join(missing)}, from the analysis extra: "
            'pip install ".[analysis]"'
        )
