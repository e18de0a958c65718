"""A transformer's steps."""

import triton
import triton.language as tl

from gcdm_fast.inference.runtimes.gpu.steps import (
    LOG2_E,
    Batch,
    Step,
    divide,
    load_constants,
    load_feature,
    load_input,
    store_output,
)


@triton.jit
def normalise(batch: Batch, step: Step, rows: tl.tuple, channel: tl.tensor) -> tl.tensor:
    """A layer norm, in a tile that has all the channels."""
    real = channel < step.taps
    values = tl.where(real, load_input(batch, step, rows, channel), 0.0)
    spread = tl.where(real, values - tl.sum(values, 1, keep_dims=True) / step.taps, 0.0)
    epsilon = tl.load(
        batch.constants + (step.constants_offset + 2 * step.out_channels) * batch.vector
    )
    unit = tl.rsqrt(tl.sum(spread * spread, 1, keep_dims=True) / step.taps + epsilon)
    shift, scale = load_constants(batch, step, 0, channel), load_constants(batch, step, 1, channel)
    return spread * unit * scale + shift


@triton.jit
def attend(
    batch: Batch,
    step: Step,
    tile: tl.tensor,
    head: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some queries of one head in one window. The softmax is rescaled as the keys come."""
    tokens, depth = step.taps, step.in_channels
    window, part = divide(tile, tl.cdiv(tokens, QUERIES))
    position, window = divide(window, step.pixels // tokens)
    sample = tl.load(batch.slots + position) * batch.sample_size
    start, first = sample + head * depth, window * tokens
    query = part * QUERIES + tl.arange(0, QUERIES)[:, None]
    channel, live = tl.arange(0, COLUMNS)[None, :], query < tokens
    asked = start + step.in_offset + (first + query) * step.in_stride
    queries = load_feature(batch, asked, channel, depth, live)
    scale = tl.load(batch.constants + step.constants_offset * batch.vector)
    bias_row = ((window * (step.out_channels // depth) + head) * tokens + query) * tokens
    peak = tl.full([QUERIES, 1], -3e38, tl.float32)
    total = tl.zeros([QUERIES, 1], tl.float32)
    result = tl.zeros([QUERIES, COLUMNS], tl.float32)
    for done in range(0, tokens, KEYS):
        key = done + tl.arange(0, KEYS)
        pixel, present = first + key[:, None], key[:, None] < tokens
        place = start + step.other_offset + pixel * step.other_stride
        keys = load_feature(batch, place, channel, depth, present)
        place = start + step.values_offset + pixel * step.values_stride
        values = load_feature(batch, place, channel, depth, present)
        scores = tl.dot(queries, tl.trans(keys), input_precision=batch.precision) * scale
        if batch.adds:
            bias = batch.weights + (step.weights_offset * batch.vector + bias_row + key[None, :])
            scores += tl.load(bias, live & (key[None, :] < tokens), 0.0)
        scores = tl.where(key[None, :] < tokens, scores * LOG2_E, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        mass, fade = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        total, peak = total * fade + tl.sum(mass, 1, keep_dims=True), new_peak
        result = tl.dot(
            mass.to(values.dtype), values, result * fade, input_precision=batch.precision
        )
    own = live & (channel < depth * batch.vector)
    store_output(batch, step, (start, first + query, own), channel, result / total)
