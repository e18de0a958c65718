"""Steps that combine pixels, each channel on its own."""

import triton
import triton.language as tl

from gcdm_fast.inference.runtimes.gpu.steps import Batch, Step, load_input


@triton.jit
def combine_taps(
    batch: Batch,
    step: Step,
    rows: tl.tuple,
    channel: tl.tensor,
    # How many taps are read together. It divides their number.
    TOGETHER: tl.constexpr,
    IS_MAXIMUM: tl.constexpr,
) -> tl.tensor:
    """Pooling, resizing and rearranging, from a table of sources with -1 for zero."""
    sample, pixel, live = rows
    initial: tl.constexpr = -float("inf") if IS_MAXIMUM else 0.0
    result = tl.full([pixel.shape[0], channel.shape[1]], initial, tl.float32)
    for start in range(0, step.taps, TOGETHER):
        for tap in tl.static_range(TOGETHER):
            entry = (start + tap) * step.pixels + pixel
            source = tl.load(batch.sources + step.sources_offset * batch.vector + entry)
            values = load_input(batch, step, (sample, source, live & (source >= 0)), channel)
            if IS_MAXIMUM:
                result = tl.maximum(result, values, tl.PropagateNan.ALL)
            else:
                weights = batch.constants + step.constants_offset * batch.vector
                result += values * tl.load(weights + entry)
    if not IS_MAXIMUM:  # noqa: SIM102
        if step.weights_offset >= 0:
            added = (step.weights_offset + pixel * step.out_channels) * batch.vector + channel
            result += tl.load(batch.weights + added, channel < step.out_channels * batch.vector)
    return result


@triton.jit
def average(
    batch: Batch, step: Step, sample: tl.tensor, channel: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Here a tile's rows are one sample's input pixels."""
    total = tl.zeros([ROWS, channel.shape[1]], tl.float32)
    for start in tl.range(0, step.taps, ROWS, num_stages=3):
        pixel = start + tl.arange(0, ROWS)[:, None]
        total += load_input(batch, step, (sample, pixel, pixel < step.taps), channel)
    return tl.sum(total, 0, keep_dims=True) / step.taps
