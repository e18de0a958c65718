"""Units on the extension's CPU kernels, which give each lane of a vector its own sample."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gcdm_fast.graph import taps
from gcdm_fast.ops.backends.loading import extension
from gcdm_fast.training.dense.features import Feature, Store
from gcdm_fast.training.dense.gradients import Gradients
from gcdm_fast.training.dense.steps import Backward


@cache
def kernels_for(dtype: torch.dtype) -> Any:
    """The fastest for features of this type, or None."""
    if extension is None or dtype not in (torch.float32, torch.bfloat16):
        return None
    return next(iter(extension.training_kernels(dtype == torch.bfloat16).values()), None)


class Taps(NamedTuple):
    """As in csrc/training/kernels.h."""

    table: Tensor
    run_ends: list[int]

    @classmethod
    def of(cls, sources: Tensor) -> "Taps":
        _, run, lengths = (sources < 0).unique(dim=0, return_inverse=True, return_counts=True)
        pixels = run.argsort(stable=True)
        table = torch.cat([pixels[:, None], sources[pixels]], dim=1).int()
        return cls(table, lengths.cumsum(0).tolist())


@lru_cache(maxsize=256)
def convolution_taps(size: taps.Pair, side: int, stride: int) -> tuple[Taps, Taps]:
    """Of a unit's convolution, and of its transpose."""
    sources = taps.Window(size, (side, side), (stride, stride), (side // 2, side // 2)).sources()
    sources = sources.t().contiguous().long()
    pixel, tap = (sources >= 0).nonzero().unbind(1)
    readers = sources.new_full((size[0] * size[1], side * side), -1)
    readers[sources[pixel, tap], tap] = pixel
    return Taps.of(sources), Taps.of(readers)


def unit(
    kernels: Any, samples: int, source: Feature, conv: nn.Conv2d, norm: nn.BatchNorm2d
) -> tuple[Feature, Backward]:
    """As `steps.unit`, on the interleaved features of this many samples."""
    groups, height, width, _ = source.values.shape
    stride = conv.stride[0]
    forward_taps, backward_taps = convolution_taps((height, width), conv.kernel_size[0], stride)
    weight = conv.weight.detach().permute(0, 2, 3, 1).contiguous()
    size = -(-height // stride), -(-width // stride)
    convolved = source.values.new_empty(groups, *size, conv.out_channels * kernels.lanes)
    kernels.convolve(source.values, weight, *forward_taps, convolved)
    store, statistics = Store(torch.empty_like(convolved)), weight.new_empty(2, conv.out_channels)
    kernels.activate(convolved, norm, statistics, samples, store.values)
    if conv.bias is not None:  # BatchNorm cancels it everywhere else.
        norm.get_buffer("running_mean").add_(conv.bias.detach(), alpha=norm.momentum)

    def backward(gradients: Gradients) -> None:
        if store.grad is None:
            return
        norm_grads = torch.empty_like(norm.weight), torch.empty_like(norm.bias)
        kernels.activate_backward(convolved, norm, statistics, samples, store.grad, *norm_grads)
        gradients[norm.weight], gradients[norm.bias] = norm_grads
        grad = convolved  # Which that call overwrote.
        weight_grad = torch.empty_like(weight)
        kernels.weight_gradient(source.values, grad, forward_taps.table, weight_grad)
        gradients[conv.weight] = weight_grad.permute(0, 3, 1, 2)
        if source.store.needs_grad:
            adds = not source.is_untouched()
            if not adds:
                source.add_grad(torch.empty_like(source.values))
            kernels.convolve(
                grad, weight, *backward_taps, source.grad(), transposed=True, adds=adds
            )

    return Feature(store), backward
