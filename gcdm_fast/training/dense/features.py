"""Features `[B, height, width, channels]` that share memory.

A dense layer appends channels to its input. Here the input and the result are the first channels
of one store, and so are their gradients: nothing is copied or summed again at each layer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gcdm_fast.ops.backends import tensor_core_problem
from gcdm_fast.ops.backends.untried import allows_untried_kernels

# Channels that our GPU kernels move as one.
GROUP = 8


def takes_gpu_kernels(values: Tensor) -> bool:
    suits = values.is_cuda and values.dtype == torch.bfloat16
    return suits and allows_untried_kernels() and not tensor_core_problem(values.device)


def new_values(like: Tensor, shape: Sequence[int], cleared: bool = False) -> Tensor:
    """For our GPU kernels, each pixel is padded to whole groups, whose values must be finite."""
    *pixels, channels = shape
    padding = -channels % GROUP if takes_gpu_kernels(like) else 0
    make = like.new_zeros if cleared else like.new_empty
    values = make(*pixels, channels + padding)
    return values[..., :channels] if padding else values


def is_padded(values: Tensor) -> bool:
    """Whether each pixel starts a group."""
    stride = as_rows(values).stride(0)
    return not (stride % GROUP or values.storage_offset() % GROUP) and stride >= values.shape[-1]


class Store:
    """Memory that features share, and its gradient once there is one."""

    def __init__(self, values: Tensor, needs_grad: bool = True) -> None:
        self.values = values
        self.needs_grad = needs_grad
        self.grad: Tensor | None = None


class Feature:
    """The first `width` channels of a store."""

    def __init__(self, store: Store, width: int | None = None) -> None:
        self.store = store
        self.width = store.values.shape[-1] if width is None else width
        self.values = store.values[..., : self.width]

    @property
    def shape(self) -> torch.Size:
        """As the model's own code sees it."""
        return channels_first(self.values).shape

    def grad(self) -> Tensor:
        """The gradient so far, to be added to in place."""
        if self.store.grad is None:
            self.store.grad = new_values(self.values, self.store.values.shape, cleared=True)
        return self.store.grad[..., : self.width]

    def add_grad(self, grad: Tensor) -> None:
        """Takes over `grad`, which the caller must not use again."""
        if self.is_untouched():
            self.store.grad = grad
        else:
            self.grad().add_(grad)

    def is_untouched(self) -> bool:
        return self.store.grad is None and self.width == self.store.values.shape[-1]


def as_rows(values: Tensor) -> Tensor:
    return values.view(-1, values.shape[-1])


def channels_first(values: Tensor) -> Tensor:
    return values.permute(0, 3, 1, 2)


def channels_last(values: Tensor) -> Tensor:
    return values.permute(0, 2, 3, 1).contiguous()
