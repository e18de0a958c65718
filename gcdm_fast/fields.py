"""Checks for the fields of frozen dataclasses that are stored as JSON.

Each returns the value in its canonical form (plain numbers, tuples), so that an object equals its
own JSON round trip.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, fields
from numbers import Integral, Real
from typing import Any

from gcdm_fast.errors import InputError

MAX_IMAGE_SIDE = 4096


def integer(name: str, value: object, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise InputError(f"{name} must be an integer from 1 to {most:,}, got {value!r}")
    return int(value)


def integers(name: str, values: object, most: int, longest: int) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or not 1 <= len(values) <= longest:
        raise InputError(f"{name} must be a list of 1 to {longest} integers, got {values!r}")
    return tuple(integer(f"each of {name}", value, most) for value in values)


def numbers(name: str, values: object) -> tuple[float, ...]:
    if not (
        isinstance(values, list | tuple)
        and values
        and all(isinstance(value, Real) and math.isfinite(value) for value in values)
    ):
        raise InputError(f"{name} must be a list of finite numbers, got {values!r}")
    return tuple(float(value) for value in values)


def height_and_width(size: object) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise InputError(f"image_size must be one side or (height, width), got {size!r}")
    height, width = (integer("each side of image_size", side, MAX_IMAGE_SIDE) for side in sides)
    return height, width


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return value


def names(name: str, values: object) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise InputError(f"{name} must be a list of strings, got {values!r}")
    seen = set()
    for value in values:
        if not isinstance(value, str):
            raise InputError(f"{name} must be a list of strings, but holds {value!r}")
        if value in seen:
            raise InputError(f"{name} holds {value!r} twice")
        seen.add(value)
    return tuple(values)


def assign(instance: object, **values: object) -> None:
    """Set fields of a frozen dataclass, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(instance, name, value)


def from_mapping[T](cls: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass, naming any field that is unknown or missing."""
    known = {field.name: field for field in fields(cls)}  # type: ignore[arg-type]
    for name in values:
        if name not in known:
            raise InputError(f"{cls.__name__} has no field {name!r}; it has {', '.join(known)}")
    for name, field in known.items():
        if name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{cls.__name__} needs the field {name!r}")
    return cls(**values)
