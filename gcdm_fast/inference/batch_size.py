"""Finding out whether a model's answer for an image depends on the batch that it is in.

Such a model cannot drop the images that leave, nor be compiled from one batch.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gcdm_fast.models.probe import QUERIES

_SHAPING = {"view", "reshape", "expand", "repeat", "arange", "zeros", "ones", "empty", "full"}
# Their comparisons check arguments, or look up caches.
_LIBRARIES = ("torch.", "einops.")


class BatchSizeWatcher(TorchFunctionMode):
    """Notes whether a forward pass uses the batch size for more than shaping tensors."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.batch = batch
        self.compared = False
        self._loose_lengths = 0

    @property
    def branches(self) -> bool:
        return self.compared or self._loose_lengths > 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in QUERIES:
            # Python makes the result of `len` a plain number, so it cannot be followed. It is
            # taken as harmless only where the very next call shapes a tensor by it.
            if self._loose_lengths and self._shapes_by_batch(func, args):
                self._loose_lengths -= 1
            self.compared, self._loose_lengths = self.branches, 0
        elif not isinstance(args[0], nn.Parameter) and args[0].shape[:1] == (self.batch,):
            if func is Tensor.__len__:
                self._loose_lengths += 1
            elif isinstance(result, torch.Size):
                return torch.Size([_Followed(self.batch, self), *result[1:]])
            elif func is Tensor.size and (*args, *(kwargs or {}).values())[1] % args[0].ndim == 0:
                return _Followed(self.batch, self)
        return result

    def _shapes_by_batch(self, func: Any, args: Sequence[Any]) -> bool:
        sizes = [arg for arg in args if not isinstance(arg, Tensor)]
        first = sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes
        name = getattr(func, "__name__", "").removeprefix("new_")
        return name in _SHAPING and [*first[:1]] == [self.batch]


class _Followed(int):
    """A number that comes from the batch size."""

    watcher: BatchSizeWatcher
    __hash__ = int.__hash__

    def __new__(cls, value: int, watcher: BatchSizeWatcher) -> "_Followed":
        number = super().__new__(cls, value)
        number.watcher = watcher
        return number


def _following(name: str) -> Callable[..., Any]:
    def calculate(number: _Followed, other: object) -> Any:
        result = getattr(int, name)(number, other)
        return _Followed(result, number.watcher) if isinstance(result, int) else result

    return calculate


def _noting(name: str) -> Callable[..., Any]:
    def compare(number: _Followed, *other: object) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not any(isinstance(o, _Followed) for o in other) and not caller.startswith(_LIBRARIES):
            number.watcher.compared = True
        return getattr(int, name)(number, *other)

    return compare


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod", "and"):
    setattr(_Followed, f"__{_name}__", _following(f"__{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool"):
    setattr(_Followed, f"__{_name}__", _noting(f"__{_name}__"))
