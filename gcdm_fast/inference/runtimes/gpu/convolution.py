"""Steps with a window of weights."""

import triton
import triton.language as tl

from gcdm_fast.inference.runtimes.gpu.steps import Batch, Step, divide, load_feature


@triton.jit
def window_of(step: Step, rows: tl.tuple) -> tl.tuple:
    """Where each row's window starts in memory, its top and its left."""
    sample, pixel, live = rows
    line, column = divide(pixel, step.out_width)
    top, left = line * step.stride_y - step.padding_y, column * step.stride_x - step.padding_x
    corner = sample + step.in_offset + (top * step.in_width + left) * step.in_stride
    # A row past the end lies below the image, which saves a mask.
    return corner, tl.where(live, top, step.in_height), left


@triton.jit
def tap_of(step: Step, window: tl.tuple, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """How far a tap is from the window's start, and whether it is in the image."""
    _corner, top, left = window
    down, across = down * step.dilation_y, across * step.dilation_x
    inside = (top + down).to(tl.uint32) < step.in_height.to(tl.uint32)
    inside &= (left + across).to(tl.uint32) < step.in_width.to(tl.uint32)
    return (down * step.in_width + across) * step.in_stride, inside


@triton.jit
def convolve(
    batch: Batch,
    step: Step,
    rows: tl.tuple,
    channel: tl.tensor,
    VECTORS_DEEP: tl.constexpr,
    IS_LINEAR: tl.constexpr,
) -> tl.tensor:
    """A matrix product over taps and channels together, so that narrow inputs fill its tiles."""
    sample, pixel, live = rows
    VECTOR: tl.constexpr = batch.vector
    DEPTH: tl.constexpr = VECTORS_DEEP * VECTOR
    depth = step.taps * step.in_channels * VECTOR
    if IS_LINEAR:
        first = (sample + step.in_offset + pixel * step.in_stride) * VECTOR
    else:
        window = window_of(step, rows)
        first = window[0] * VECTOR
    filters = batch.weights + (step.weights_offset * VECTOR + channel * depth)
    wanted = channel < step.out_channels * VECTOR
    result = tl.zeros([pixel.shape[0], channel.shape[1]], tl.float32)
    for start in range(0, depth, DEPTH):
        position = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
        along = position[None, :]
        if IS_LINEAR:
            inputs = tl.load(batch.memory + (first + along), live & (along < depth), 0.0)
        else:
            tap = divide(along // VECTOR, step.in_channels)[0]
            down, across = divide(tap, step.kernel_width)
            shift, inside = tap_of(step, window, down, across)
            offsets = first + ((shift - tap * step.in_channels) * VECTOR + along)
            inputs = tl.load(batch.memory + offsets, inside & (along < depth), 0.0)
        taken = tl.load(filters + position[:, None], wanted & (position[:, None] < depth), 0.0)
        result = tl.dot(inputs, taken, result, input_precision=batch.precision)
    return result


@triton.jit
def convolve_depthwise(
    batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    window = window_of(step, rows)
    channels = step.out_channels * batch.vector
    filters = batch.weights + (step.weights_offset * batch.vector + channel)
    result = tl.zeros([window[0].shape[0], channel.shape[1]], tl.float32)
    for down in range(step.taps // WIDTH):
        for across in tl.static_range(WIDTH):
            shift, inside = tap_of(step, window, down, across)
            values = load_feature(batch, window[0] + shift, channel, step.in_channels, inside)
            weight = tl.load(filters + (down * WIDTH + across) * channels, channel < channels, 0.0)
            result += values.to(tl.float32) * weight.to(tl.float32)
    return result
