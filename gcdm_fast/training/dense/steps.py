"""The steps of a pass. Each gives a feature, and a backward that hands its gradient on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gcdm_fast.training.dense.convolution import convolve
from gcdm_fast.training.dense.features import (
    Feature,
    Gradients,
    Store,
    as_rows,
    channels_first,
    channels_last,
)
from gcdm_fast.training.dense.norm import normalize, normalize_backward

Backward = Callable[[Gradients], None]

_threshold_backward = torch.ops.aten.threshold_backward.default


def unit(source: Feature, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Feature, Backward]:
    """Convolution, BatchNorm and ReLU."""
    convolved, convolve_backward = convolve(source, conv)
    rows = as_rows(convolved)
    activated, statistics = normalize(rows, norm)
    store = Store(activated.relu_().view_as(convolved))

    def backward(gradients: Gradients) -> None:
        if store.grad is not None:
            grad = _threshold_backward(as_rows(store.grad), activated, 0)
            grad, gradients[norm.weight], gradients[norm.bias] = normalize_backward(
                grad, rows, norm, statistics
            )
            convolve_backward(grad.view_as(convolved), gradients)

    return Feature(store), backward


def append(parts: Sequence[Feature], capacity: int, extends: bool) -> tuple[Feature, Backward]:
    """Concatenate, into the first part's store if `extends`, or else one of `capacity` channels."""
    first = parts[0]
    if extends:
        store, width, parts = first.store, first.width, parts[1:]
    else:
        store, width = Store(first.values.new_empty(*first.values.shape[:-1], capacity)), 0
    places = []
    for part in parts:
        places.append(slice(width, width + part.width))
        store.values[..., places[-1]].copy_(part.values)
        width += part.width

    def backward(_: Gradients) -> None:
        if store.grad is not None:
            for part, place in zip(parts, places, strict=True):
                part.add_grad(store.grad[..., place])

    return Feature(store, width), backward


def through_autograd(
    source: Feature, function: Callable[[Tensor], Tensor]
) -> tuple[Feature, Backward]:
    """Any function of one feature that has no parameters, such as pooling or resizing."""
    # Not a view, or autograd would take later appends to the store for changes to this input.
    leaf = channels_first(source.values.contiguous().data).requires_grad_()
    with torch.enable_grad():
        result = function(leaf)
    store = Store(channels_last(result.detach()))

    def backward(_: Gradients) -> None:
        if store.grad is not None:
            (grad,) = torch.autograd.grad(result, leaf, channels_first(store.grad))
            source.add_grad(channels_last(grad))

    return Feature(store), backward
