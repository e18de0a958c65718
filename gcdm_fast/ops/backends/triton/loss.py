"""The evidential and Jensen-Shannon terms, as in csrc/rows/loss.h."""

import triton
import triton.language as tl

from gcdm_fast.ops.backends.triton.loss_state import (
    EXIT_STATS,
    MEAN,
    NO_EVIDENTIAL,
    RATE_STATS,
    SOFTMAX,
    SQUARED_ERROR,
    exit_weight,
    load_labels,
    log_ratios,
    softmax,
)
from gcdm_fast.ops.backends.triton.rows import (
    load,
    load_evidence,
    own_samples,
    row_max,
    row_sum,
    tile,
)


@triton.jit
def store_all(pointer: tl.tensor, values: tl.tuple, live: tl.tensor, counts: tl.tensor) -> None:
    for position in tl.static_range(len(values)):
        tl.store(pointer + position, tl.where(counts, values[position], 0.0), live)


@triton.jit
def summarise(
    logits: tl.tensor,
    row: tl.tensor,
    counts: tl.tensor,
    label: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The last tile's evidence, and the row's total, peak and evidence at the label."""
    evidence = tl.zeros([row.shape[0], BLOCK], tl.float32)
    total = tl.zeros(row.shape, tl.float32)
    peak, at_label = total, total
    for start in range(0, K, BLOCK):
        classes, offsets, mask = tile(row, counts, start, K, BLOCK)
        evidence = load_evidence(logits, offsets, mask)[0]
        total += row_sum(evidence)
        peak = tl.maximum(peak, row_max(evidence))
        at_label += row_sum(tl.where(classes == label, evidence, 0.0))
    return evidence, total, peak, at_label


@triton.jit
def partition(
    logits: tl.tensor,
    row: tl.tensor,
    counts: tl.tensor,
    evidence: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """A softmax's scale and log partition, and the sum of its squares."""
    total = tl.zeros(row.shape, tl.float32)
    squares = total
    for start in range(0, K, BLOCK):
        classes, offsets, mask = tile(row, counts, start, K, BLOCK)
        if K > BLOCK:
            evidence = load_evidence(logits, offsets, mask)[0]
        mass = tl.where(classes < K, tl.exp((evidence - peak) * rate), 0.0)
        total += row_sum(mass)
        squares += row_sum(mass * mass)
    scale = 1.0 / total
    return scale, tl.log(total), squares * scale * scale


@triton.jit
def evidential_term(
    logits: tl.tensor,
    row: tl.tensor,
    counts: tl.tensor,
    label: tl.tensor,
    summary: tl.tuple,
    normaliser: tl.tuple,
    smoothing: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The unweighted term, and the exit's statistics: its peak and its EvidentialSlope."""
    evidence, total, peak, at_label = summary
    zero = tl.zeros(row.shape, tl.float32)
    on_label = zero + (1.0 - smoothing)
    spread = zero + smoothing / K
    damping = 1.0 / (total + (K + 1))
    value, by_q, by_q_squared, by_evidence, constant = zero, zero, zero, zero, zero
    if KIND == SQUARED_ERROR:
        unit = 1.0 / (total + K)
        along_belief, p_squared = zero, zero
        for start in range(0, K, BLOCK):
            classes, offsets, mask = tile(row, counts, start, K, BLOCK)
            if K > BLOCK:
                evidence = load_evidence(logits, offsets, mask)[0]
            belief = evidence * unit
            error = tl.where(mask, belief - tl.where(classes == label, on_label, 0.0) - spread, 0.0)
            p = tl.where(mask, belief + unit, 0.0)
            value += row_sum(error * error)
            along_belief += row_sum(error * belief)
            p_squared += row_sum(p * p)
        variance = (1.0 - p_squared) * damping
        value += variance
        by_evidence = 2.0 * unit * damping
        constant = -2.0 * unit * (spread + along_belief + (unit - p_squared) * damping)
        constant -= variance * damping
        on_label *= 2.0 * unit
    elif KIND != NO_EVIDENTIAL:
        _scale, log_partition, q_squared = normaliser
        value = log_partition + on_label * (peak - at_label) + smoothing * (peak - total / K)
        by_q = zero + 1.0
        constant = -spread
        if KIND == SOFTMAX:
            variance = (1.0 - q_squared) * damping / K
            value += variance
            by_q_squared = -2.0 * damping / K
            by_q -= by_q_squared * q_squared
            constant -= variance * damping
    return value, (peak, by_q, by_q_squared, by_evidence, constant, -on_label)


@triton.jit
def store_terms(
    outputs: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    counts: tl.tensor,
    evidential: tl.tensor,
    js: tl.tensor,
    js_weight: tl.tensor,
) -> None:
    evidential = tl.where(counts, evidential, 0.0)
    # Rounding can leave nearly equal exits just below zero.
    js = tl.where(counts, tl.where(js < 0.0, 0.0, js), 0.0)
    parts, losses = outputs
    tl.store(parts + row, evidential, live)
    tl.store(parts + rows + row, js, live)
    tl.store(losses + row, evidential + js_weight * js, live)
    tl.store(losses + rows + row, counts.to(tl.float32), live)


@triton.jit
def loss_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    stats: tl.tensor,
    rates: tl.tuple,
    weights: tl.tuple,
    js_weight: tl.tensor,
    smoothing: tl.tensor,
    samples: tl.tensor,
    FIRST_JS_RATE: tl.constexpr,
    KIND: tl.constexpr,
    EXITS: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    RATES: tl.constexpr = len(rates)
    WIDTH: tl.constexpr = EXIT_STATS + RATE_STATS * RATES
    sample, live = own_samples(samples, ROWS)
    exit_rows = tl.cast(samples, tl.int64)
    label, counts = load_labels(target, sample, live)
    tl.device_assert(~counts | ((label >= 0) & (label < K)), "target is out of bounds")
    zero = tl.zeros([ROWS, 1], tl.float32)

    last_row = (EXITS - 1) * exit_rows + sample
    saved = stats + (sample * EXITS + (EXITS - 1)) * WIDTH
    teacher = summarise(logits, last_row, counts, label, K, BLOCK)
    in_first_tile = tl.arange(0, BLOCK)[None, :] < K
    normalisers: tl.tuple = ()
    distributions: tl.tuple = ()
    for slot in tl.static_range(RATES):
        rate = rates[slot]
        scales = partition(logits, last_row, counts, teacher[0], teacher[2], rate, K, BLOCK)
        store_all(
            saved + (EXIT_STATS + RATE_STATS * slot),
            (scales[0], scales[1], zero, zero),
            live,
            counts,
        )
        normalisers += (scales,)
        distributions += (
            softmax(teacher[0], teacher[2], rate, scales[0], scales[1], in_first_tile),
        )
    value, exit_stats = evidential_term(
        logits, last_row, counts, label, teacher, normalisers[0], smoothing, KIND, K, BLOCK
    )
    store_all(saved, exit_stats, live, counts)
    value *= exit_weight(weights, EXITS - 1)
    rows = EXITS * exit_rows
    outputs = parts, stats + rows * WIDTH
    store_terms(outputs, last_row, rows, live, counts, value, zero, js_weight)

    for exit in range(EXITS - 1):
        row = exit * exit_rows + sample
        saved = stats + (sample * EXITS + exit) * WIDTH
        own = summarise(logits, row, counts, label, K, BLOCK)
        js = zero
        for slot in tl.static_range(RATES):
            rate = rates[slot]
            scales = partition(logits, row, counts, own[0], own[2], rate, K, BLOCK)
            if slot == 0:
                value, exit_stats = evidential_term(
                    logits, row, counts, label, own, scales, smoothing, KIND, K, BLOCK
                )
                store_all(saved, exit_stats, live, counts)
            own_divergence, teacher_divergence = zero, zero
            if slot >= FIRST_JS_RATE:
                for start in range(0, K, BLOCK):
                    classes, offsets, mask = tile(row, counts, start, K, BLOCK)
                    evidence = own[0]
                    q, log_q = distributions[slot]
                    if K > BLOCK:
                        evidence = load_evidence(logits, offsets, mask)[0]
                        last = load_evidence(logits, last_row * K + classes, mask)[0]
                        scale, log_partition, _squares = normalisers[slot]
                        q, log_q = softmax(last, teacher[2], rate, scale, log_partition, mask)
                    p, log_p = softmax(evidence, own[2], rate, scales[0], scales[1], classes < K)
                    own_ratio, teacher_ratio = log_ratios(p, q, log_p - log_q)
                    own_divergence += row_sum(p * own_ratio)
                    teacher_divergence += row_sum(q * teacher_ratio)
                js += (own_divergence + teacher_divergence) * (0.5 / (RATES - FIRST_JS_RATE))
            rate_stats = (scales[0], scales[1], own_divergence, teacher_divergence)
            store_all(saved + (EXIT_STATS + RATE_STATS * slot), rate_stats, live, counts)
        value *= exit_weight(weights, exit)
        store_terms(outputs, row, rows, live, counts, value, js, js_weight)


@triton.jit
def total_kernel(
    losses: tl.tensor,
    loss: tl.tensor,
    rows: tl.tensor,
    EXITS: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the losses in a fixed order. Their counts and the factor follow them."""
    counted = losses + rows
    total = tl.zeros([BLOCK], tl.float32)
    count = total
    start = 0
    while start < rows:
        offsets = start + tl.arange(0, BLOCK)
        total += load(losses, offsets, offsets < rows)
        count += load(counted, offsets, offsets < rows)
        start += BLOCK
    factor = EXITS / tl.sum(count) if REDUCTION == MEAN else 1.0
    tl.store(counted + rows, factor)
    tl.store(loss, tl.sum(total) * factor)
