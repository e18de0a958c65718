"""One kernel for all of a network's steps. Shapes come from tables, so few forms are compiled.

A tile's rows are output pixels of the samples still running, and its columns are channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

CONVOLUTION, WEIGHTED_SUM, MAXIMUM, LAYER_NORM, GLOBAL_SUM = map(tl.constexpr, range(5))
# A tile's rows in all but a convolution.
PLAIN_ROWS = tl.constexpr(32)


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
    taps: Any
    is_logits: Any
    # In `constants`: a convolution's bias, a sum's weights, or a layer norm's parameters.
    constants_offset: Any
    sources_offset: Any = 0
    normalised_count: Any = 0
    # The rest is a convolution's alone.
    weights_offset: Any = 0
    residual_offset: Any = -1
    residual_stride: Any = 0
    relu: Any = 0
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
    vector: Any
    tf32: Any


_STEP_FIELDS, _TASK_FIELDS = tl.constexpr(len(Step._fields)), tl.constexpr(len(Task._fields))


@triton.jit
def read_row(table: tl.tensor, row: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        values += (tl.load(table + row * FIELDS + field),)
    return values


@triton.jit
def tile_rows(batch: Batch, step: Step, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Where each row's sample starts, its pixel, and whether there is such a row."""
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < batch.count * step.pixels
    sample = tl.load(batch.slots + row // step.pixels, live, 0) * batch.sample_size
    return sample, row % step.pixels, live


@triton.jit
def load_input(
    batch: Batch,
    step: Step,
    sample: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    offsets = (sample + step.in_offset + pixel * step.in_stride) * batch.vector + channel
    return tl.load(batch.memory + offsets, live & (channel < step.in_channels * batch.vector), 0.0)


@triton.jit
def store_output(
    batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor, values: tl.tensor
) -> None:
    sample, pixel, live = rows
    if batch.tf32:
        # To nearest, since tensor cores cut the low bits off, a bias that would add up.
        rounded = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(
            tl.float32, bitcast=True
        )
        values = tl.where((step.is_logits == 0) & (values == values), rounded, values)
    offsets = (sample + step.out_offset + pixel * step.out_stride) * batch.vector + channel
    tl.store(batch.memory + offsets, values, live & (channel < step.out_channels * batch.vector))


@triton.jit
def convolve(
    batch: Batch,
    step: Step,
    rows: tl.tuple,
    channel: tl.tensor,
    weights: tl.tensor,
    constants: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A matrix product over taps and channels together, so that narrow inputs fill its tiles."""
    sample, pixel, live = rows
    wanted = channel < step.out_channels * batch.vector
    span = step.in_channels * batch.vector
    depth = step.taps * span
    top = pixel // step.out_width * step.stride_y - step.padding_y
    left = pixel % step.out_width * step.stride_x - step.padding_x
    corner = (
        sample + step.in_offset + (top * step.in_width + left) * step.in_stride
    ) * batch.vector
    filters = step.weights_offset * batch.vector + channel * depth
    result = tl.zeros([pixel.shape[0], channel.shape[1]], tl.float32)
    for start in range(0, depth, DEPTH):
        position = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
        tap, within = (position // span)[None, :], (position % span)[None, :]
        down = tap // step.kernel_width * step.dilation_y
        across = tap % step.kernel_width * step.dilation_x
        inside = (top + down).to(tl.uint32) < step.in_height.to(tl.uint32)
        inside &= (left + across).to(tl.uint32) < step.in_width.to(tl.uint32)
        shift = (down * step.in_width + across) * step.in_stride * batch.vector + within
        inputs = tl.load(batch.memory + (corner + shift), live & inside & (tap < step.taps), 0.0)
        column = position[:, None]
        taken = tl.load(weights + (filters + column), wanted & (column < depth), 0.0)
        result = tl.dot(inputs, taken, result, input_precision=PRECISION)

    result += tl.load(constants + step.constants_offset + channel, wanted)
    residual = (sample + step.residual_offset + pixel * step.residual_stride) * batch.vector
    if step.residual_offset >= 0:
        result += tl.load(batch.memory + (residual + channel), live & wanted).to(tl.float32)
    return tl.where((result < 0.0) & (step.relu != 0), 0.0, result)


@triton.jit
def combine_taps(
    batch: Batch,
    step: Step,
    rows: tl.tuple,
    channel: tl.tensor,
    sources: tl.tensor,
    constants: tl.tensor,
) -> tl.tensor:
    """Pooling, resizing and copying: each channel on its own."""
    sample, pixel, live = rows
    result = tl.zeros([PLAIN_ROWS, channel.shape[1]], tl.float32)
    for tap in range(step.taps):
        entry = pixel * step.taps + tap
        source = tl.load(sources + step.sources_offset + entry)
        values = load_input(batch, step, sample, source, channel, live).to(tl.float32)
        weight = tl.load(constants + step.constants_offset + entry, step.kind != MAXIMUM, 0.0)
        larger = tl.where((tap == 0) | (values > result) | (values != values), values, result)
        result = tl.where(step.kind == MAXIMUM, larger, result + values * weight)
    return result


@triton.jit
def normalise(
    batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor, constants: tl.tensor
) -> tl.tensor:
    """A layer norm of each sample's one vector."""
    COLUMNS: tl.constexpr = channel.shape[1]
    sample, _pixel, live = rows
    count = step.normalised_count
    total = tl.zeros([PLAIN_ROWS, COLUMNS], tl.float32)
    for start in range(0, count, COLUMNS):
        other = start + tl.arange(0, COLUMNS)[None, :]
        total += tl.where(other < count, load_input(batch, step, sample, 0, other, live), 0.0)
    mean = tl.sum(total, 1, keep_dims=True) / count
    squares = tl.zeros([PLAIN_ROWS, COLUMNS], tl.float32)
    for start in range(0, count, COLUMNS):
        other = start + tl.arange(0, COLUMNS)[None, :]
        spread = load_input(batch, step, sample, 0, other, live) - mean
        squares += tl.where(other < count, spread * spread, 0.0)
    scales = constants + step.constants_offset
    unit = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / count + tl.load(scales + 2 * count))
    result = (load_input(batch, step, sample, 0, channel, live) - mean) * unit
    result *= tl.load(scales + channel, channel < count, 0.0)
    return result + tl.load(scales + count + channel, channel < count, 0.0)


@triton.jit
def sum_globally(
    batch: Batch,
    step: Step,
    sample: tl.tensor,
    channel: tl.tensor,
    sources: tl.tensor,
    constants: tl.tensor,
) -> tl.tensor:
    """A weighted sum of many pixels to one. Here a tile's rows are one sample's taps."""
    result = tl.zeros([PLAIN_ROWS, channel.shape[1]], tl.float32)
    for start in range(0, step.taps, PLAIN_ROWS):
        tap = start + tl.arange(0, PLAIN_ROWS)[:, None]
        live = tap < step.taps
        source = tl.load(sources + step.sources_offset + tap, live, 0)
        weight = tl.load(constants + step.constants_offset + tap, live, 0.0)
        result += load_input(batch, step, sample, source, channel, live).to(tl.float32) * weight
    return tl.sum(result, 0, keep_dims=True)


@triton.jit(do_not_specialize=["sample_size"])
def steps_kernel(
    tasks: tl.tensor,
    steps: tl.tensor,
    weights: tl.tensor,
    constants: tl.tensor,
    sources: tl.tensor,
    memory: tl.tensor,
    sample_size: tl.tensor,
    # How many samples are still running, and then which.
    running: tl.tensor,
    VECTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    count = tl.load(running)
    task = Task(*read_row(tasks, tl.program_id(0), _TASK_FIELDS))
    if count == 0:
        return
    batch = Batch(memory, sample_size, count, running + 1, VECTOR, PRECISION == "tf32")
    step = Step(*read_row(steps, task.step, _STEP_FIELDS))
    first, stride = task.first_row_tile, task.row_tile_stride
    channel = task.column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if step.kind == CONVOLUTION:
        for tile in tl.range(first, tl.cdiv(count * step.pixels, ROWS), stride, disable_licm=True):
            rows = tile_rows(batch, step, tile, ROWS)
            result = convolve(batch, step, rows, channel, weights, constants, DEPTH, PRECISION)
            store_output(batch, step, rows, channel, result)
    elif step.kind == GLOBAL_SUM:
        for one in range(first, count, stride):
            sample = tl.load(running + 1 + one) * sample_size
            total = sum_globally(batch, step, sample, channel, sources, constants)
            store_output(batch, step, (sample, 0, True), channel, total)
    else:
        for tile in range(first, tl.cdiv(count * step.pixels, PLAIN_ROWS), stride):
            rows = tile_rows(batch, step, tile, PLAIN_ROWS)
            if step.kind == LAYER_NORM:
                result = normalise(batch, step, rows, channel, constants)
            else:
                result = combine_taps(batch, step, rows, channel, sources, constants)
            store_output(batch, step, rows, channel, result)
