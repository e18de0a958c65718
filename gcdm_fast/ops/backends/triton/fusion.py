"""Sequential fusion and its decisions, as in csrc/rows/fusion.h."""

import triton
import triton.language as tl

from gcdm_fast.ops.backends.triton.rows import (
    load,
    load_evidence,
    load_gradient,
    own_samples,
    row_max,
    row_sum,
    tile,
)


@triton.jit
def side(total: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The strength of one of the two opinions, and its weight in a step."""
    strength = total + K
    return strength, 0.25 + total / strength


@triton.jit
def step_scalars(
    prior_total: tl.tensor, own_total: tl.tensor, starts: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """fused = a0 * prior + a1 * own + a2 * prior * own; just `own` where the chain starts."""
    prior_strength, prior_weight = side(prior_total, K)
    own_strength, own_weight = side(own_total, K)
    scale = tl.where(starts, 0.0, 1.0 / (prior_strength + own_strength + K))
    a1 = tl.where(starts, 1.0, prior_strength * scale * own_weight)
    return own_strength * scale * prior_weight, a1, 0.5 * scale


@triton.jit
def grad_total(
    total: tl.tensor,
    other_total: tl.tensor,
    a: tl.tensor,
    a2: tl.tensor,
    grad_a: tl.tensor,
    grad_other_a: tl.tensor,
    cross: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    """The gradient of one side's sum. `a` is its scalar, and `cross` is a2 times a2's gradient."""
    strength = total + K
    other_strength, other_weight = side(other_total, K)
    rate = K / strength * (other_strength / strength)
    other_share = (other_strength + K) * (2.0 * a2) * other_weight
    return (grad_a * (rate - a) + grad_other_a * other_share - cross) * (2.0 * a2)


@triton.jit
def load_prior(
    initial: tl.tensor,
    evidence: tl.tensor,
    exit: tl.tensor,
    exit_step: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    prior = load(evidence + (exit - 1) * exit_step, offsets, mask & (exit > 0))
    if initial is not None:
        prior += load(initial, offsets, mask & (exit == 0))
    return prior


@triton.jit
def fuse_kernel(
    logits: tl.tensor,
    initial: tl.tensor,
    evidence: tl.tensor,
    uncertainty: tl.tensor,
    label: tl.tensor,
    confidence: tl.tensor,
    samples: tl.tensor,
    # Whether `evidence` is only a [samples, K] workspace for rows that are not resident.
    OVERWRITE: tl.constexpr,
    SOFTMAX_SCORE: tl.constexpr,
    EXITS: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, live = own_samples(samples, ROWS)
    exit_rows = tl.cast(samples, tl.int64)
    evidence_step = exit_rows * (0 if OVERWRITE else K)
    fused = tl.zeros([ROWS, BLOCK], tl.float32)
    fused_total = tl.zeros([ROWS, 1], tl.float32)
    if initial is not None:
        for start in range(0, K, BLOCK):
            _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
            fused = load(initial, offsets, mask)
            fused_total += row_sum(fused)

    for exit in range(EXITS):
        exit_logits = logits + exit * exit_rows * K
        own = tl.zeros([ROWS, BLOCK], tl.float32)
        own_total = tl.zeros([ROWS, 1], tl.float32)
        for start in range(0, K, BLOCK):
            _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
            own = load_evidence(exit_logits, offsets, mask)[0]
            own_total += row_sum(own)
        a0, a1, a2 = step_scalars(fused_total, own_total, (exit == 0) & (initial is None), K)

        fused_total = tl.zeros([ROWS, 1], tl.float32)
        best = tl.full([ROWS, 1], -1.0, tl.float32)
        second = tl.zeros([ROWS, 1], tl.float32)
        winner = tl.zeros([ROWS, 1], tl.int32)
        for start in range(0, K, BLOCK):
            classes, offsets, mask = tile(sample, live, start, K, BLOCK)
            if K > BLOCK:
                own = load_evidence(exit_logits, offsets, mask)[0]
                fused = load_prior(initial, evidence, exit, evidence_step, offsets, mask)
            fused = (own * a2 + a0) * fused + own * a1
            fused_total += row_sum(fused)
            if evidence is not None:
                tl.store(evidence + exit * evidence_step + offsets, fused, mask)
            if label is not None:
                tile_best = row_max(fused)
                tile_winner = -row_max(tl.where(fused == tile_best, -classes, 1 - K))
                tile_second = row_max(tl.where(classes == tile_winner, 0.0, fused))
                second = tl.maximum(tl.maximum(second, tile_second), tl.minimum(best, tile_best))
                winner = tl.where(tile_best > best, tile_winner, winner)
                best = tl.maximum(best, tile_best)
        if K > BLOCK:
            # Another thread may read what this one stored.
            tl.debug_barrier()

        index = exit * exit_rows + sample
        tl.store(uncertainty + index, K / (fused_total + K), live)
        if label is not None:
            score = best - second
            if SOFTMAX_SCORE:
                rivals = tl.zeros([ROWS, 1], tl.float32)
                for start in range(0, K, BLOCK):
                    classes, offsets, mask = tile(sample, live, start, K, BLOCK)
                    if K > BLOCK:
                        fused = load(evidence + exit * evidence_step, offsets, mask)
                    is_rival = mask & (classes != winner)
                    rivals += row_sum(tl.where(is_rival, tl.exp(fused - second), 0.0))
                score -= tl.log(rivals)
            tl.store(label + index, winner, live)
            # Comparisons skip a NaN, but the sum keeps it.
            score = tl.where(fused_total < float("inf"), score, float("nan"))
            tl.store(confidence + index, score, live)


@triton.jit
def fuse_backward_kernel(
    logits: tl.tensor,
    initial: tl.tensor,
    evidence: tl.tensor,
    uncertainty: tl.tensor,
    grad_evidence: tl.tensor,
    grad_uncertainty: tl.tensor,
    grad_logits: tl.tensor,
    grad_initial: tl.tensor,
    # [samples, K], for the carried gradient of rows that are not resident.
    workspace: tl.tensor,
    samples: tl.tensor,
    BROADCAST: tl.constexpr,
    EXITS: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, live = own_samples(samples, ROWS)
    exit_rows = tl.cast(samples, tl.int64)
    step = exit_rows * K
    carry = tl.zeros([ROWS, BLOCK], tl.float32)
    carry_total = tl.zeros([ROWS, 1], tl.float32)
    for done in range(EXITS):
        exit = EXITS - 1 - done
        index = exit * exit_rows + sample
        u = tl.load(uncertainty + index, live, other=1.0)
        carry_total -= load_gradient(grad_uncertainty, index, live, False) * u * u / K

        grad = tl.zeros([ROWS, BLOCK], tl.float32)
        prior, own, slope = grad, grad, grad
        prior_total = tl.zeros([ROWS, 1], tl.float32)
        own_total, grad_a0, grad_a1, cross = prior_total, prior_total, prior_total, prior_total
        for start in range(0, K, BLOCK):
            _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
            if K > BLOCK:
                carry = load(workspace, offsets, mask & (done > 0))
            upstream = load_gradient(grad_evidence, exit * step + offsets, mask, BROADCAST)
            grad = upstream + carry + carry_total
            if K > BLOCK:
                tl.store(workspace + offsets, grad, mask)
            prior = load_prior(initial, evidence, exit, step, offsets, mask)
            own, slope = load_evidence(logits, exit * step + offsets, mask)
            prior_total += row_sum(prior)
            own_total += row_sum(own)
            grad_a0 += row_sum(grad * prior)
            grad_a1 += row_sum(grad * own)
            # Scaled down by the fused strength, lest it overflow.
            cross += row_sum(grad * prior * (own * u))
        if K > BLOCK:
            tl.debug_barrier()

        a0, a1, a2 = step_scalars(prior_total, own_total, (exit == 0) & (initial is None), K)
        cross *= a2 / u
        carry_total = grad_total(prior_total, own_total, a0, a2, grad_a0, grad_a1, cross, K)
        grad_own_total = grad_total(own_total, prior_total, a1, a2, grad_a1, grad_a0, cross, K)
        for start in range(0, K, BLOCK):
            _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
            if K > BLOCK:
                grad = load(workspace, offsets, mask)
                prior = load_prior(initial, evidence, exit, step, offsets, mask)
                own, slope = load_evidence(logits, exit * step + offsets, mask)
            grad_own = grad * (prior * a2 + a1) + grad_own_total
            tl.store(grad_logits + exit * step + offsets, grad_own * slope, mask)
            carry = grad * (own * a2 + a0)
            if K > BLOCK:
                tl.store(workspace + offsets, carry, mask)
            if initial is not None:
                tl.store(grad_initial + offsets, carry + carry_total, mask & (exit == 0))
        if K > BLOCK:
            tl.debug_barrier()
