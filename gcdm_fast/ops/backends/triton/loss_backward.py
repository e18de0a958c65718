"""The gradient of the loss, as in csrc/rows/loss_backward.h."""

import triton
import triton.language as tl

from gcdm_fast.ops.backends.triton.loss_state import (
    EXIT_STATS,
    NO_EVIDENTIAL,
    NO_REDUCTION,
    RATE_STATS,
    exit_weight,
    load_labels,
    log_ratios,
    softmax,
)
from gcdm_fast.ops.backends.triton.rows import (
    load,
    load_evidence,
    own_samples,
    tile,
)


@triton.jit
def saved_softmax(
    evidence: tl.tensor,
    saved: tl.tensor,
    slot: tl.constexpr,
    rate: tl.tensor,
    counts: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    rate_stats = saved + (EXIT_STATS + RATE_STATS * slot)
    scale, log_partition = load(rate_stats, 0, counts), load(rate_stats, 1, counts)
    return softmax(evidence, load(saved, 0, counts), rate, scale, log_partition, mask)


@triton.jit
def evidential_gradient(
    saved: tl.tensor, counts: tl.tensor, evidence: tl.tensor, q: tl.tensor, is_label: tl.tensor
) -> tl.tensor:
    grad = (q * load(saved, 2, counts) + load(saved, 1, counts)) * q
    grad += evidence * load(saved, 3, counts) + tl.where(is_label, load(saved, 5, counts), 0.0)
    return grad + load(saved, 4, counts)


@triton.jit
def upstream(
    grad_loss: tl.tensor,
    factor: tl.tensor,
    row: tl.tensor,
    counts: tl.tensor,
    REDUCTION: tl.constexpr,
) -> tl.tensor:
    if REDUCTION == NO_REDUCTION:
        grad = load(grad_loss, row, counts)
    else:
        grad = tl.where(counts, tl.load(grad_loss) * tl.load(factor), 0.0)
    return grad


@triton.jit
def loss_backward_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    stats: tl.tensor,
    grad_loss: tl.tensor,
    grad_logits: tl.tensor,
    rates: tl.tuple,
    weights: tl.tuple,
    js_weight: tl.tensor,
    samples: tl.tensor,
    FIRST_JS_RATE: tl.constexpr,
    DETACH_TEACHER: tl.constexpr,
    KIND: tl.constexpr,
    REDUCTION: tl.constexpr,
    EXITS: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Nothing is reduced, so each tile has a program of its own, which runs through the exits."""
    RATES: tl.constexpr = len(rates)
    WIDTH: tl.constexpr = EXIT_STATS + RATE_STATS * RATES
    sample, live = own_samples(samples, ROWS)
    exit_rows = tl.cast(samples, tl.int64)
    label, counts = load_labels(target, sample, live)
    classes, offsets, in_bounds = tile(sample, live, tl.program_id(1) * BLOCK, K, BLOCK)
    mask = in_bounds & counts
    factor = stats + exit_rows * (EXITS * (WIDTH + 2))

    last_offsets = (EXITS - 1) * exit_rows * K + offsets
    teacher_saved = stats + (sample * EXITS + (EXITS - 1)) * WIDTH
    teacher, teacher_slope = load_evidence(logits, last_offsets, mask)
    distributions: tl.tuple = ()
    for slot in tl.static_range(RATES):
        distributions += (saved_softmax(teacher, teacher_saved, slot, rates[slot], counts, mask),)
    grad_teacher = tl.zeros([ROWS, BLOCK], tl.float32)

    for exit in range(EXITS - 1):
        saved = stats + (sample * EXITS + exit) * WIDTH
        own, slope = load_evidence(logits, exit * exit_rows * K + offsets, mask)
        scale = upstream(grad_loss, factor, exit * exit_rows + sample, counts, REDUCTION)
        grad = tl.zeros([ROWS, BLOCK], tl.float32)
        for slot in tl.static_range(RATES):
            p, log_p = saved_softmax(own, saved, slot, rates[slot], counts, mask)
            if slot == 0 and KIND != NO_EVIDENTIAL:
                grad = evidential_gradient(saved, counts, own, p, classes == label)
                grad *= scale * exit_weight(weights, exit)
            if slot >= FIRST_JS_RATE:
                q, log_q = distributions[slot]
                own_ratio, teacher_ratio = log_ratios(p, q, log_p - log_q)
                rate_stats = saved + (EXIT_STATS + RATE_STATS * slot)
                js_scale = scale * js_weight * rates[slot] * (0.5 / (RATES - FIRST_JS_RATE))
                grad += p * js_scale * (own_ratio - load(rate_stats, 2, counts))
                if not DETACH_TEACHER:
                    grad_teacher += q * js_scale * (teacher_ratio - load(rate_stats, 3, counts))
        tl.store(grad_logits + exit * exit_rows * K + offsets, grad * slope, in_bounds)

    if KIND != NO_EVIDENTIAL:
        last_row = (EXITS - 1) * exit_rows + sample
        weight = upstream(grad_loss, factor, last_row, counts, REDUCTION)
        weight *= exit_weight(weights, EXITS - 1)
        grad_teacher += weight * evidential_gradient(
            teacher_saved, counts, teacher, distributions[0][0], classes == label
        )
    tl.store(grad_logits + last_offsets, grad_teacher * teacher_slope, in_bounds)
