"""The tables that the kernel reads, and what all kinds of step share.

A tile's rows are output pixels of the samples still running, and its columns are channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gcdm_fast.graph.nodes import Activation

(
    CONVOLUTION,
    # A convolution that reads only its own pixel.
    LINEAR,
    DEPTHWISE,
    WEIGHTED_SUM,
    MAXIMUM,
    AFFINE,
    GATE,
    AVERAGE,
    LAYER_NORM,
    ATTENTION,
) = map(tl.constexpr, range(10))

_IDENTITY, _RELU, _RELU6, _HARDSWISH, _HARDSIGMOID, _SIGMOID, _SILU, _GELU, _GELU_TANH = (
    tl.constexpr(activation.value) for activation in Activation
)
LOG2_E = tl.constexpr(1.44269504)


class Step(NamedTuple):
    """A row of the step table. Places and channels count vectors of 16 bytes."""

    kind: Any
    in_offset: Any
    in_stride: Any
    in_channels: Any
    out_offset: Any
    out_stride: Any
    out_channels: Any
    pixels: Any
    is_logits: Any
    activation: Any
    # A residual, a gate, or attention's keys; and its values.
    other_offset: Any = -1
    other_stride: Any = 0
    values_offset: Any = 0
    values_stride: Any = 0
    # How many pixels each output reads; or how many channels a layer norm has.
    taps: Any = 1
    constants_offset: Any = 0
    sources_offset: Any = 0
    weights_offset: Any = -1
    # The rest is a convolution's alone.
    in_height: Any = 1
    in_width: Any = 1
    out_width: Any = 1
    kernel_width: Any = 1
    stride_y: Any = 1
    stride_x: Any = 1
    padding_y: Any = 0
    padding_x: Any = 0
    dilation_y: Any = 1
    dilation_x: Any = 1


class Task(NamedTuple):
    """A row of a launch's table: which tiles one program computes."""

    step: Any
    column_tile: Any
    first_row_tile: Any
    row_tile_stride: Any


class Batch(NamedTuple):
    memory: Any
    sample_size: Any
    # How many samples are running, and their slots.
    count: Any
    slots: Any
    weights: Any
    constants: Any
    sources: Any
    vector: Any
    precision: Any
    # That of all the steps, or the identity if each at most clamps.
    curve: Any
    # Whether any step has a residual, or attention a bias.
    adds: Any


@triton.jit
def divide(number: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """The quotient and the remainder. Without signs, they take fewer instructions."""
    quotient = (tl.cast(number, tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)
    return quotient, number - quotient * divisor


@triton.jit
def tile_rows(batch: Batch, step: Step, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Where each row's sample starts, its pixel, and whether there is such a row."""
    position, pixel = divide(tile * ROWS + tl.arange(0, ROWS)[:, None], step.pixels)
    live = position < batch.count
    return tl.load(batch.slots + position, live, 0) * batch.sample_size, pixel, live


@triton.jit
def load_feature(
    batch: Batch, place: tl.tensor, channel: tl.tensor, width: tl.tensor, live: tl.tensor
) -> tl.tensor:
    pointers = batch.memory + (place * batch.vector + channel)
    return tl.load(pointers, live & (channel < width * batch.vector), 0.0)


@triton.jit
def load_input(batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor) -> tl.tensor:
    sample, pixel, live = rows
    place = sample + step.in_offset + pixel * step.in_stride
    return load_feature(batch, place, channel, step.in_channels, live).to(tl.float32)


@triton.jit
def load_other(batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor) -> tl.tensor:
    sample, pixel, live = rows
    place = sample + step.other_offset + pixel * step.other_stride
    return load_feature(batch, place, channel, step.out_channels, live).to(tl.float32)


@triton.jit
def load_constants(batch: Batch, step: Step, row: tl.constexpr, channel: tl.tensor) -> tl.tensor:
    """From a table with a row for each of a bias and a scale."""
    width = step.out_channels * batch.vector
    pointers = batch.constants + (step.constants_offset * batch.vector + row * width + channel)
    return tl.load(pointers, channel < width, 0.0)


@triton.jit
def clamp(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def sigmoid(values: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(values * -LOG2_E))  # One instruction, which a division is not.
    return root * root


@triton.jit
def normal_share(values: tl.tensor) -> tl.tensor:
    """The normal distribution's function, within 1e-7 (Abramowitz and Stegun, 26.2.17)."""
    root = tl.rsqrt(1.0 + 0.2316419 * tl.abs(values))
    t = root * root
    series = (((0.53070271 * t - 0.72657601) * t + 0.71070687) * t - 0.14224837) * t + 0.12741480
    tail = series * t * tl.exp2(values * values * (-0.5 * LOG2_E))
    return tl.where(values < 0.0, tail, 1.0 - tail)


@triton.jit
def finish(
    batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """Adds the bias and the residual, and applies the activation."""
    values += load_constants(batch, step, 0, channel)
    if batch.adds:
        sample, pixel, live = rows
        values += load_other(batch, step, (sample, pixel, live & (step.other_offset >= 0)), channel)
    if batch.curve == _IDENTITY:
        kind = step.activation
        low = tl.where(kind == _IDENTITY, -float("inf"), 0.0)
        values = clamp(values, low, tl.where(kind == _RELU6, 6.0, float("inf")))
    elif batch.curve == _HARDSIGMOID:
        values = clamp(values * (1 / 6) + 0.5, 0.0, 1.0)
    elif batch.curve == _HARDSWISH:
        values *= clamp(values * (1 / 6) + 0.5, 0.0, 1.0)
    elif batch.curve == _SIGMOID:
        values = sigmoid(values)
    elif batch.curve == _SILU:
        values *= sigmoid(values)
    elif batch.curve == _GELU_TANH:
        values *= sigmoid(values * (1.59576912 + 0.07135482 * values * values))
    else:
        values *= normal_share(values)
    return values


@triton.jit
def store_output(
    batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor, values: tl.tensor
) -> None:
    sample, pixel, live = rows
    if batch.precision == "tf32":
        # To nearest, since tensor cores cut the low bits off, a bias that would add up.
        bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        rounds = (step.is_logits == 0) & (values == values)
        values = tl.where(rounds, bits.to(tl.float32, bitcast=True), values)
    offsets = (sample + step.out_offset + pixel * step.out_stride) * batch.vector + channel
    tl.store(batch.memory + offsets, values, live & (channel < step.out_channels * batch.vector))
