"""A narrow convolution and its gradients, as matrix products with patches that are never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from gcdm_fast.ops.backends.triton.overlap import await_inputs
from gcdm_fast.training.dense.convolution import Convolved
from gcdm_fast.training.dense.features import GROUP, Feature, is_padded, new_values
from gcdm_fast.training.dense.gpu.maps import (
    CHANNEL_GROUP,
    Map,
    kernel_of_two_maps,
    launch,
    padded,
    padded_width,
    places,
)
from gcdm_fast.training.dense.gradients import Gradients

_BLOCK = tl.constexpr(256)


@triton.jit
def load_patches(
    source: Map,
    target: Map,
    row: tl.tensor,
    position: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    SIDE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """For pixels of `target`, the source's values at positions in [taps, padded channels]."""
    if SIDE == 1:
        pointers, mask = places(source, row, position, count)
    else:
        span = padded_width(source)
        tap, line = position // span, row // target.width
        y, x = line % target.height, row % target.width
        down, across = tap // SIDE - SIDE // 2, tap % SIDE - SIDE // 2
        mask = (row < count) & (tap < SIDE * SIDE)
        if TRANSPOSED:
            # The stride is 1 or 2.
            y, x = y - down, x - across
            mask &= (y | x) & (stride - 1) == 0
            y, x = y >> (stride - 1), x >> (stride - 1)
        else:
            y, x = y * stride + down, x * stride + across
        mask &= (y >= 0) & (y < source.height) & (x >= 0) & (x < source.width)
        pixel = (line // target.height * source.height + y) * source.width + x
        pointers = source.data + (pixel * source.stride_groups * CHANNEL_GROUP + position % span)
    return tl.load(pointers, mask, 0.0)


@kernel_of_two_maps("stride")
def convolve_kernel(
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
    # [the target's channels, taps, the source's padded channels]
    weight: tl.tensor,
    batch: tl.tensor,
    stride: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    # From the output's gradient to the input's, which may hold a sum already.
    TRANSPOSED: tl.constexpr,
    ADDS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    source = Map(a, a_height, a_width, a_channels, a_stride_groups)
    target = Map(b, b_height, b_width, b_channels, b_stride_groups)
    count, depth = batch * b_height * b_width, SIDE * SIDE * padded_width(source)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    await_inputs(OVERLAPS)
    for start in range(0, depth, DEPTH):
        position = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
        patches = load_patches(source, target, row, position[None], count, stride, SIDE, TRANSPOSED)
        mask = (position[:, None] < depth) & (channel < b_channels)
        filters = tl.load(weight + (channel * depth + position[:, None]), mask, 0.0)
        result = tl.dot(patches, filters, result)
    pointers, stored = places(target, row, channel, count)
    if ADDS:
        result += tl.load(pointers, stored).to(tl.float32)
    tl.store(pointers, result, stored)


@kernel_of_two_maps("stride")
def weight_gradient_kernel(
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
    # [programs, outputs, taps, padded inputs]: each sums over some of the pixels.
    parts: tl.tensor,
    batch: tl.tensor,
    stride: tl.tensor,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    source = Map(a, a_height, a_width, a_channels, a_stride_groups)
    grad = Map(b, b_height, b_width, b_channels, b_stride_groups)
    count, depth = batch * b_height * b_width, SIDE * SIDE * padded_width(source)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    position = tl.program_id(2) * DEPTH + tl.arange(0, DEPTH)
    result = tl.zeros([DEPTH, COLUMNS], tl.float32)
    await_inputs(OVERLAPS)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        patches = load_patches(source, grad, row, position[None], count, stride, SIDE, False)
        pointers, mask = places(grad, row, channel, count)
        result = tl.dot(tl.trans(patches), tl.load(pointers, mask, 0.0), result)
    offsets = (tl.program_id(0) * b_channels + channel) * depth + position[:, None]
    tl.store(parts + offsets, result, (channel < b_channels) & (position[:, None] < depth))


@triton.jit(do_not_specialize=["outputs", "taps", "inputs"])
def pack_kernel(
    # [outputs, taps, inputs]
    weight: tl.tensor,
    forth: tl.tensor,
    back: tl.tensor,
    outputs: tl.tensor,
    taps: tl.tensor,
    inputs: tl.tensor,
    OVERLAPS: tl.constexpr,
) -> None:
    """Narrows and pads the weights both ways round, so that a product loads whole vectors."""
    span = tl.cdiv(inputs, CHANNEL_GROUP) * CHANNEL_GROUP
    output_span = tl.cdiv(outputs, CHANNEL_GROUP) * CHANNEL_GROUP
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    output, tap, within = index // span // taps, index // span % taps, index % span
    await_inputs(OVERLAPS)
    real = (output < outputs) & (within < inputs)
    values = tl.load(weight + (output * taps + tap) * inputs + within, real, 0.0)
    tl.store(forth + index, values, output < outputs)
    place = (within * taps + tap) * output_span + output
    tl.store(back + place, values, (output < output_span) & (within < inputs))


@triton.jit(do_not_specialize=["programs", "rows", "inputs"])
def add_parts_kernel(
    # [programs, rows, padded inputs]
    parts: tl.tensor,
    total: tl.tensor,
    programs: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    span = tl.cdiv(inputs, CHANNEL_GROUP) * CHANNEL_GROUP
    index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([PARTS, COLUMNS], tl.float32)
    await_inputs(OVERLAPS)
    for start in range(0, programs, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        mask = (part < programs) & (index[None, :] < rows * span)
        sums += tl.load(parts + (part * rows * span + index[None, :]), mask, 0.0)
    row, within = index // span, index % span
    tl.store(total + row * inputs + within, tl.sum(sums, 0), (row < rows) & (within < inputs))


def suits(conv: nn.Conv2d) -> bool:
    """Wide layers are the libraries' own ground."""
    widths = conv.in_channels, conv.out_channels
    if conv.kernel_size == conv.stride == (1, 1):
        return min(widths) < 64 or any(width % GROUP for width in widths)
    is_narrow = conv.out_channels < 64 or conv.in_channels % GROUP
    return bool(is_narrow) and conv.stride[0] <= 2


def convolve(source: Feature, conv: nn.Conv2d) -> Convolved:
    """The convolution is a unit's, with no bias."""
    values = padded(source.values)
    batch, height, width, inputs = values.shape
    side, stride, outputs = conv.kernel_size[0], conv.stride[0], conv.out_channels
    weight = conv.weight.detach().permute(0, 2, 3, 1).contiguous()
    forth = values.new_empty(outputs, side * side * _padded(inputs))
    back = values.new_empty(inputs, side * side * _padded(outputs))
    grid = (triton.cdiv(_padded(outputs) * forth.shape[1], _BLOCK.value),)
    launch(pack_kernel, grid, weight, forth, back, outputs, side * side, inputs)

    def multiply(a: Tensor, b: Tensor, filters: Tensor, transposed: bool, adds: bool) -> None:
        count, columns = b.shape[:3].numel(), _columns(b)
        rows, depth, stages = _tile(count, columns, filters.shape[1])
        grid = triton.cdiv(count, rows), triton.cdiv(b.shape[3], columns)
        launch(
            *(convolve_kernel, grid, *Map.of(a), *Map.of(b), filters, batch, stride),
            *(side, rows, columns, depth, transposed, adds),
            num_stages=stages,
        )

    def backward(grad: Tensor, gradients: Gradients) -> None:
        with gradients.aside(values, grad):
            total = _weight_gradient(values, grad, weight, stride)
            gradients[conv.weight] = total.permute(0, 3, 1, 2)
        if source.store.needs_grad:
            adds = not source.is_untouched() and is_padded(source.grad())
            total = source.grad() if adds else new_values(values, values.shape)
            multiply(grad, total, back, True, adds)
            if not adds:
                source.add_grad(total)

    size = triton.cdiv(height, stride), triton.cdiv(width, stride)
    result = new_values(values, (batch, *size, outputs))
    multiply(values, result, forth, False, False)
    return result, backward


def _tile(count: int, columns: int, depth: int) -> tuple[int, int, int]:
    """Its rows, depth and stages."""
    return 128 if count >= 2**16 else 64, 32 if depth <= 96 else 64, 3


def _weight_gradient(values: Tensor, grad: Tensor, weight: Tensor, stride: int) -> Tensor:
    outputs, side, _, inputs = weight.shape
    depth, columns = side * side * _padded(inputs), _columns(grad)
    rows, tile_depth, wanted = 128, 64, 256
    tiles = triton.cdiv(outputs, columns), triton.cdiv(depth, tile_depth)
    row_tiles = triton.cdiv(grad.shape[:3].numel(), rows)
    programs = min(row_tiles, triton.cdiv(wanted, tiles[0] * tiles[1]))
    parts, total = weight.new_empty(programs, outputs, depth), torch.empty_like(weight)
    launch(
        *(weight_gradient_kernel, (programs, *tiles), *Map.of(values), *Map.of(grad), parts),
        *(len(values), stride, side, rows, columns, tile_depth),
    )
    at_once = 128 if programs > 32 else 16
    grid = (triton.cdiv(outputs * depth, 2048 // at_once),)
    launch(
        *(add_parts_kernel, grid, parts, total),
        *(programs, outputs * side * side, inputs, at_once, 2048 // at_once),
    )
    return total


def _columns(values: Tensor) -> int:
    return min(max(int(triton.next_power_of_2(values.shape[3])), 16), 64)


def _padded(channels: int) -> int:
    return int(triton.cdiv(channels, GROUP)) * GROUP
