"""Bilinear resizing and its gradient, each as a weighted sum from a table, with no atomics."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from gcdm_fast.graph.taps import Pair, bilinear
from gcdm_fast.ops.backends.triton.overlap import await_inputs
from gcdm_fast.training.dense.features import Feature, Store, is_padded, new_values
from gcdm_fast.training.dense.gpu.maps import Map, kernel_of_two_maps, launch, padded, places
from gcdm_fast.training.dense.gradients import Gradients
from gcdm_fast.training.dense.steps import Backward

_ROWS, _COLUMNS, _TOGETHER = map(tl.constexpr, (64, 16, 4))


@kernel_of_two_maps("taps")
def resize_kernel(
    a: tl.tensor,
    a_height: tl.tensor,
    a_width: tl.tensor,
    a_channels: tl.tensor,
    a_stride_groups: tl.tensor,
    b: tl.tensor,
    b_height: tl.tensor,
    b_width: tl.tensor,
    b_channels: tl.tensor,
    b_stride_groups: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    taps: tl.tensor,
    batch: tl.tensor,
    ADDS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    source = Map(a, a_height, a_width, a_channels, a_stride_groups)
    target = Map(b, b_height, b_width, b_channels, b_stride_groups)
    pixels, source_pixels = b_height * b_width, a_height * a_width
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]
    channel = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    pointers, stored = places(target, row, channel, batch * pixels)
    await_inputs(OVERLAPS)
    result = tl.load(pointers, stored & ADDS, 0.0).to(tl.float32)
    for start in range(0, taps, _TOGETHER):
        for tap in tl.static_range(_TOGETHER):
            entry = (start + tap) * pixels + row % pixels
            pixel = row // pixels * source_pixels + tl.load(sources + entry)
            weight = tl.load(weights + entry)
            read, mask = places(source, pixel, channel, batch * source_pixels)
            result += weight * tl.load(read, mask & (weight != 0), 0.0).to(tl.float32)
    tl.store(pointers, result, stored)


def resize(source: Feature, size: Pair) -> tuple[Feature, Backward]:
    """With the corners aligned."""
    batch, height, width, channels = source.values.shape
    forth, back = _tables((height, width), size, source.values.device)
    store = Store(new_values(source.values, (batch, *size, channels)))
    _sum(padded(source.values), store.values, forth, adds=False)

    def backward(_: Gradients) -> None:
        if store.grad is not None:
            adds = not source.is_untouched() and is_padded(source.grad())
            total = source.grad() if adds else new_values(source.values, source.values.shape)
            _sum(padded(store.grad), total, back, adds)
            if not adds:
                source.add_grad(total)

    return Feature(store), backward


def _sum(source: Tensor, target: Tensor, table: tuple[Tensor, ...], adds: bool) -> None:
    rows, channels = target.shape[:3].numel(), target.shape[3]
    grid = triton.cdiv(rows, _ROWS.value), triton.cdiv(channels, _COLUMNS.value)
    maps = *Map.of(source), *Map.of(target)
    launch(resize_kernel, grid, *maps, *table, len(table[0]), len(source), adds)


@cache
def _tables(size: Pair, new_size: Pair, device: torch.device) -> list[tuple[Tensor, ...]]:
    """Sources and weights `[taps, pixels]`, for the result and for the gradient."""
    sources, weights = bilinear(size, new_size)
    readers = torch.arange(sources.shape[1], device="cpu").expand_as(sources)
    read, order = sources[weights != 0].long().sort(stable=True)
    turn = torch.arange(len(read), device="cpu") - torch.searchsorted(read, read)
    taps = triton.cdiv(int(turn.max()) + 1, _TOGETHER.value) * _TOGETHER.value
    back = [table.new_zeros(taps, size[0] * size[1]) for table in (sources, weights)]
    for table, values in zip(back, (readers, weights), strict=True):
        table[turn, read] = values[weights != 0][order].to(table.dtype)
    return [tuple(table.to(device) for table in pair) for pair in ((sources, weights), back)]
