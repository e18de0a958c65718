"""Belief and uncertainty of one exit, as in csrc/rows/opinion.h."""

import triton
import triton.language as tl

from gcdm_fast.ops.backends.triton.rows import (
    load,
    load_evidence,
    load_gradient,
    own_samples,
    row_sum,
    tile,
)


@triton.jit
def opinion_kernel(
    logits: tl.tensor,
    belief: tl.tensor,
    uncertainty: tl.tensor,
    samples: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, live = own_samples(samples, ROWS)
    evidence = tl.zeros([ROWS, BLOCK], tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    for start in range(0, K, BLOCK):
        _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
        evidence = load_evidence(logits, offsets, mask)[0]
        total += row_sum(evidence)
    per_strength = 1.0 / (total + K)
    for start in range(0, K, BLOCK):
        _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
        if K > BLOCK:
            evidence = load_evidence(logits, offsets, mask)[0]
        tl.store(belief + offsets, evidence * per_strength, mask)
    tl.store(uncertainty + sample, K * per_strength, live)


@triton.jit
def opinion_backward_kernel(
    logits: tl.tensor,
    belief: tl.tensor,
    uncertainty: tl.tensor,
    grad_belief: tl.tensor,
    grad_uncertainty: tl.tensor,
    grad_logits: tl.tensor,
    samples: tl.tensor,
    BROADCAST: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, live = own_samples(samples, ROWS)
    u = load(uncertainty, sample, live)
    shared = load_gradient(grad_uncertainty, sample, live, False) * u
    upstream = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, K, BLOCK):
        _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
        upstream = load_gradient(grad_belief, offsets, mask, BROADCAST)
        shared += row_sum(upstream * load(belief, offsets, mask))
    for start in range(0, K, BLOCK):
        _classes, offsets, mask = tile(sample, live, start, K, BLOCK)
        if K > BLOCK:
            upstream = load_gradient(grad_belief, offsets, mask, BROADCAST)
        slope = load_evidence(logits, offsets, mask)[1]
        tl.store(grad_logits + offsets, (upstream - shared) * (u / K) * slope, mask)
