"""The libraries that draw and explain are optional, and are checked before slow work starts."""

from importlib.util import find_spec


def require(purpose: str, *packages: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise ValueError(
            f"{purpose} needs {' and '.join(missing)}, from the analysis extra: "
            'pip install ".[analysis]"'
        )
