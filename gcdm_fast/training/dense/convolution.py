"""Two ways to convolve a feature with torch's kernels, each with its backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast.training.dense.features import (
    Feature,
    as_rows,
    channels_first,
    channels_last,
)
from gcdm_fast.training.dense.gradients import Gradients

# The result, and a function that takes its gradient.
Convolved = tuple[Tensor, Callable[[Tensor, Gradients], None]]

_convolution_backward = torch.ops.aten.convolution_backward.default


def convolve(source: Feature, conv: nn.Conv2d) -> Convolved:
    """Take the quickest way. The convolution is a unit's: square, padded, and in one group."""
    if conv.kernel_size == conv.stride == (1, 1):
        return _pointwise(source, conv)
    return _spatial(source, conv)


def _pointwise(source: Feature, conv: nn.Conv2d) -> Convolved:
    """A matrix product, which unlike a convolution reads and adds to part of a store in place."""
    rows = as_rows(source.values)
    weight = conv.weight.flatten(1).to(rows.dtype)

    def backward(grad: Tensor, gradients: Gradients) -> None:
        grad = as_rows(grad)
        gradients[conv.weight] = (grad.T @ rows).view_as(conv.weight)
        if source.is_untouched():
            source.add_grad((grad @ weight).view_as(source.values))
        else:
            as_rows(source.grad()).addmm_(grad, weight)

    return (rows @ weight.T).unflatten(0, source.values.shape[:-1]), backward


def _spatial(source: Feature, conv: nn.Conv2d) -> Convolved:
    dtype = source.values.dtype
    weight = conv.weight.to(dtype, memory_format=torch.channels_last)
    bias = None if conv.bias is None else conv.bias.to(dtype)
    geometry: Any = (conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups)

    def inputs() -> Tensor:
        return channels_first(source.values.contiguous())

    def backward(grad: Tensor, gradients: Gradients) -> None:
        wanted = (source.store.needs_grad, True, False)
        input_grad, gradients[conv.weight], _ = _convolution_backward(
            channels_first(grad), inputs(), weight, None, *geometry, wanted
        )
        if source.store.needs_grad:
            source.add_grad(channels_last(input_grad))

    return channels_last(torch.convolution(inputs(), weight, bias, *geometry)), backward
