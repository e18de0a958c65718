"""BatchNorm and ReLU of a matrix `[positions, channels]` in Triton: two launches each way.

The first leaves partial sums, which each program of the second adds up in a fixed order. Padding
channels have no weight or bias, and so come out as zeros.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from gcdm_fast.ops.backends.triton.overlap import await_inputs
from gcdm_fast.training.dense.features import GROUP, is_padded
from gcdm_fast.training.dense.gpu.maps import launch as launch_kernel
from gcdm_fast.training.dense.norm import Statistics

_TILE = 4096
_MOST_PARTS = tl.constexpr(128)
_MOST_PROGRAMS = 512
_kernel = triton.jit(do_not_specialize=["count", "groups", "grad_groups", "channels", "parts"])


@triton.jit
def own_channels(width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return channel, channel < width


@triton.jit
def tile(
    start: tl.tensor, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    channel, wanted = own_channels(width, COLUMNS)
    row = start + tl.arange(0, ROWS)[:, None]
    return row * width + channel, wanted & (row < count)


@triton.jit
def store_sums(sums: tl.tensor, first: tl.tensor, second: tl.tensor, width: tl.tensor) -> None:
    channel, wanted = own_channels(width, first.shape[1])
    place = sums + tl.program_id(0) * 2 * width + channel
    tl.store(place, tl.sum(first, 0, keep_dims=True), wanted)
    tl.store(place + width, tl.sum(second, 0, keep_dims=True), wanted)


@triton.jit
def load_sums(
    sums: tl.tensor, parts: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    channel, wanted = own_channels(width, COLUMNS)
    part = tl.arange(0, _MOST_PARTS)[:, None]
    place, mask = sums + part * 2 * width + channel, wanted & (part < parts)
    first, second = tl.load(place, mask, 0.0), tl.load(place + width, mask, 0.0)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)


@triton.jit
def load_standardised(
    rows: tl.tensor, offsets: tl.tensor, mask: tl.tensor, mean: tl.tensor, inverse_std: tl.tensor
) -> tl.tensor:
    return (tl.load(rows + offsets, mask, 0.0).to(tl.float32) - mean) * inverse_std


@_kernel
def moments_kernel(
    rows: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """About the first row, so that a large mean does not swamp the variance."""
    await_inputs(OVERLAPS)
    width = groups * GROUP
    channel, wanted = own_channels(width, COLUMNS)
    origin = tl.load(rows + channel, wanted, 0.0).to(tl.float32)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = total
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        offsets, mask = tile(start, count, width, ROWS, COLUMNS)
        values = tl.where(mask, load_standardised(rows, offsets, mask, origin, 1.0), 0.0)
        total += values
        squares += values * values
    store_sums(sums, total, squares, width)


@_kernel
def activate_kernel(
    rows: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    parameters: tl.tuple,
    statistics: tl.tuple,
    running: tl.tuple,
    momentum: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    width = groups * GROUP
    channel, wanted = own_channels(channels, COLUMNS)
    weight = tl.load(parameters[0] + channel, wanted, 0.0)
    bias = tl.load(parameters[1] + channel, wanted, 0.0)
    origin = tl.load(rows + channel, wanted, 0.0).to(tl.float32)
    total, squares = load_sums(sums, parts, width, COLUMNS)
    mean = origin + total / count
    variance = tl.abs(squares - total * total / count) / count
    inverse_std = tl.rsqrt(variance + epsilon)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        offsets, mask = tile(start, count, width, ROWS, COLUMNS)
        values = load_standardised(rows, offsets, mask, mean, inverse_std) * weight + bias
        tl.store(result + offsets, tl.where(values < 0.0, 0.0, values), mask)
    if tl.program_id(0) == 0:
        old = tl.load(running[0] + channel, wanted), tl.load(running[1] + channel, wanted)
        # Several threads hold each channel, and all must read before one writes.
        tl.debug_barrier()
        new = mean, variance * count / (count - 1)
        for i in tl.static_range(2):
            tl.store(statistics[i] + channel, (mean, inverse_std)[i], wanted)
            tl.store(running[i] + channel, old[i] + momentum * (new[i] - old[i]), wanted)


@_kernel
def backward_kernel(
    rows: tl.tensor,
    grad: tl.tensor,
    grad_groups: tl.tensor,
    GRAD_GROUP: tl.constexpr,
    # The gradients of the rows, the weight and the bias; or None, in the launch that sums.
    results: tl.tuple,
    sums: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    parameters: tl.tuple,
    statistics: tl.tuple,
    count: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    width = groups * GROUP
    channel, wanted = own_channels(channels, COLUMNS)
    weight = tl.load(parameters[0] + channel, wanted, 0.0)
    bias = tl.load(parameters[1] + channel, wanted, 0.0)
    mean = tl.load(statistics[0] + channel, wanted, 0.0)
    inverse_std = tl.load(statistics[1] + channel, wanted, 0.0)
    if results is None:
        weight_grad = tl.zeros([ROWS, COLUMNS], tl.float32)
        bias_grad = weight_grad
    else:
        weight_grad, bias_grad = load_sums(sums, parts, width, COLUMNS)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        offsets, mask = tile(start, count, width, ROWS, COLUMNS)
        standardised = load_standardised(rows, offsets, mask, mean, inverse_std)
        row = start + tl.arange(0, ROWS)[:, None]
        present = (row < count) & (channel < tl.cdiv(channels, GRAD_GROUP) * GRAD_GROUP)
        upstream = tl.load(grad + (row * grad_groups * GRAD_GROUP + channel), present, 0.0)
        upstream = tl.where(standardised * weight + bias <= 0.0, 0.0, upstream.to(tl.float32))
        if results is None:
            weight_grad += upstream * standardised
            bias_grad += upstream
        else:
            upstream -= standardised * (weight_grad / count) + bias_grad / count
            tl.store(results[0] + offsets, upstream * (weight * inverse_std), mask)
    if results is None:
        store_sums(sums, weight_grad, bias_grad, width)
    elif tl.program_id(0) == 0:
        tl.store(results[1] + channel, weight_grad, wanted)
        tl.store(results[2] + channel, bias_grad, wanted)


class _Launcher:
    def __init__(self, rows: Tensor) -> None:
        count, channels = len(rows), rows.stride(0)
        columns = min(max(triton.next_power_of_2(channels), 8), 32)
        self._shape = count, *_in_groups(rows), _TILE // columns, columns
        self._column_tiles = triton.cdiv(channels, columns)
        most = triton.cdiv(_MOST_PROGRAMS, self._column_tiles)
        self.programs = min(triton.cdiv(count, _TILE // columns), most)
        self.parts = min(self.programs, _MOST_PARTS.value)
        self.sums = rows.new_empty(self.parts, 2, channels, dtype=torch.float32)

    def __call__(self, kernel: Any, programs: int, *arguments: Any) -> None:
        launch_kernel(kernel, (programs, self._column_tiles), *arguments, *self._shape, num_warps=8)


def activate(rows: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Statistics]:
    """As in `dense.norm`. The rows are adjacent but for their padding."""
    launch, result = _Launcher(rows), _empty_like(rows)
    statistics = torch.empty_like(norm.weight), torch.empty_like(norm.weight)
    launch(moments_kernel, launch.parts, rows, launch.sums)
    launch(
        activate_kernel,
        launch.programs,
        *(rows, result, launch.sums, launch.parts, rows.shape[1], (norm.weight, norm.bias)),
        *(statistics, (norm.running_mean, norm.running_var), norm.momentum, norm.eps),
    )
    return result, Statistics(*statistics)


def activate_backward(
    grad: Tensor, rows: Tensor, _: Tensor, norm: nn.BatchNorm2d, statistics: Statistics
) -> tuple[Tensor, Tensor, Tensor]:
    launch = _Launcher(rows)
    results = _empty_like(rows), torch.empty_like(norm.weight), torch.empty_like(norm.bias)
    inputs = rows, grad, *_in_groups(grad)
    shared = launch.sums, launch.parts, rows.shape[1], (norm.weight, norm.bias), tuple(statistics)
    launch(backward_kernel, launch.parts, *inputs, None, *shared)
    launch(backward_kernel, launch.programs, *inputs, results, *shared)
    return results


def _in_groups(rows: Tensor) -> tuple[int, int]:
    """The stride, as a number of groups and their size."""
    group = GROUP if is_padded(rows) else 1
    return rows.stride(0) // group, group


def _empty_like(rows: Tensor) -> Tensor:
    return rows.new_empty(len(rows), rows.stride(0))[:, : rows.shape[1]]
