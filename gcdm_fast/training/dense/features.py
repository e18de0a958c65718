"""Features `[B, height, width, channels]` that share memory.

A dense layer appends channels to its input. Here the input and the result are the first channels
of one store, and so are their gradients: nothing is copied or summed again at each layer.
"""

import torch
from torch import Tensor

Gradients = dict[Tensor, Tensor]  # By parameter.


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
            self.store.grad = torch.zeros_like(self.store.values)
        return self.store.grad[..., : self.width]

    def add_grad(self, grad: Tensor) -> None:
        """Takes over `grad`, which the caller must not use again."""
        if self.is_untouched():
            self.store.grad = grad.contiguous()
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
