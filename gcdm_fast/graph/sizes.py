"""Numbers that remember which tensor's size they come from.

A network that is cut into stages must still take any batch and image size. One that branches on
the batch size cannot drop the images that leave.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

# Their comparisons check arguments, or look up caches.
_LIBRARIES = ("torch.", "einops.")


class Listener(Protocol):
    def compared(self, outcome: "Followed") -> None: ...


class Followed:
    """The result of `function(*operands)`, where an operand may be a node or another of these."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    is_of_batch: bool
    listener: Listener

    @property
    def plain(self) -> Any:
        return int(self) if isinstance(self, int) else float(self)  # type: ignore[arg-type]


class _Int(Followed, int):
    __hash__ = int.__hash__


class _Float(Followed, float):
    __hash__ = float.__hash__


def followed(
    value: float, listener: Listener, is_of_batch: bool, function: Any, *operands: Any
) -> Any:
    number = _Int(value) if isinstance(value, int) else _Float(value)
    number.function, number.operands = function, operands
    number.is_of_batch, number.listener = is_of_batch, listener
    return number


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, Followed) else value


def _operator(function: Callable[..., Any], reflected: bool, compares: bool) -> Callable[..., Any]:
    def calculate(number: Followed, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, number) if reflected else (number, *others)
        value = function(*map(plain, operands))
        of_batch = [operand.is_of_batch for operand in operands if isinstance(operand, Followed)]
        result = followed(value, number.listener, any(of_batch), function, *operands)
        if not compares:
            return result
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if sum(of_batch) < 2 and not caller.startswith(_LIBRARIES):
            number.listener.compared(result)
        return value

    return calculate


for _kind in (_Int, _Float):
    for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg", "and"):
        _function = getattr(operator, f"__{_name}__")
        setattr(_kind, f"__{_name}__", _operator(_function, False, False))
        setattr(_kind, f"__r{_name}__", _operator(_function, True, False))
    for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(_kind, f"__{_name}__", _operator(getattr(operator, _name), False, True))
    setattr(_kind, "__bool__", _operator(lambda x: x != 0, False, True))  # noqa: B010
