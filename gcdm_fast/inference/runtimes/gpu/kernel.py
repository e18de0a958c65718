"""One kernel for a wave's steps of one kind. Shapes come from tables, so few forms are compiled."""

import triton
import triton.language as tl

from gcdm_fast.inference.runtimes.gpu.convolution import convolve, convolve_depthwise
from gcdm_fast.inference.runtimes.gpu.pooling import average, combine_taps
from gcdm_fast.inference.runtimes.gpu.steps import (
    AFFINE,
    ATTENTION,
    AVERAGE,
    CONVOLUTION,
    DEPTHWISE,
    GATE,
    LAYER_NORM,
    LINEAR,
    MAXIMUM,
    Batch,
    Step,
    Task,
    finish,
    load_constants,
    load_input,
    load_other,
    store_output,
    tile_rows,
)
from gcdm_fast.inference.runtimes.gpu.tokens import attend, normalise
from gcdm_fast.ops.backends.triton.overlap import await_inputs

_STEP_FIELDS, _TASK_FIELDS = tl.constexpr(len(Step._fields)), tl.constexpr(len(Task._fields))


@triton.jit
def read_row(table: tl.tensor, row: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        values += (tl.load(table + row * FIELDS + field),)
    return values


@triton.jit
def compute_tile(
    batch: Batch,
    step: Step,
    rows: tl.tuple,
    channel: tl.tensor,
    KIND: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    if KIND == CONVOLUTION or KIND == LINEAR:  # noqa: SIM109
        result = convolve(batch, step, rows, channel, DEPTH, KIND == LINEAR)
        result = finish(batch, step, rows, channel, result)
    elif KIND == DEPTHWISE:
        result = convolve_depthwise(batch, step, rows, channel, DEPTH)
        result = finish(batch, step, rows, channel, result)
    elif KIND == AFFINE:
        result = load_input(batch, step, rows, channel) * load_constants(batch, step, 1, channel)
        result = finish(batch, step, rows, channel, result)
    elif KIND == GATE:
        result = load_input(batch, step, rows, channel) * load_other(batch, step, rows, channel)
    elif KIND == LAYER_NORM:
        result = normalise(batch, step, rows, channel)
    else:
        result = combine_taps(batch, step, rows, channel, DEPTH, KIND == MAXIMUM)
    return result


@triton.jit
def run_task(
    batch: Batch,
    step: Step,
    task: Task,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    count, first, stride = batch.count, task.first_row_tile, task.row_tile_stride
    channel = task.column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if KIND == AVERAGE:
        for position in range(first, count, stride):
            sample = tl.load(batch.slots + position) * batch.sample_size
            mean = average(batch, step, sample, channel, ROWS)
            store_output(batch, step, (sample, 0, True), channel, mean)
    elif KIND == ATTENTION:
        tiles = count * (step.pixels // step.taps) * tl.cdiv(step.taps, ROWS)
        for tile in range(first, tiles, stride):
            attend(batch, step, tile, task.column_tile, ROWS, DEPTH, COLUMNS)
    else:
        for tile in tl.range(first, tl.cdiv(count * step.pixels, ROWS), stride, disable_licm=True):
            rows = tile_rows(batch, step, tile, ROWS)
            result = compute_tile(batch, step, rows, channel, KIND, DEPTH)
            store_output(batch, step, rows, channel, result)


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
    KIND: tl.constexpr,
    CURVE: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    task = Task(*read_row(tasks, tl.program_id(0), _TASK_FIELDS))
    step = Step(*read_row(steps, task.step, _STEP_FIELDS))
    await_inputs(OVERLAPS)
    samples = memory, sample_size, tl.load(running), running + 1
    # With no name of its own, since an assignment would turn its constants into tensors.
    run_task(
        Batch(*samples, weights, constants, sources, VECTOR, PRECISION, CURVE, ADDS),
        step,
        task,
        KIND,
        ROWS,
        COLUMNS,
        DEPTH,
    )
