"""What the Triton kernels share.

A program owns ROWS samples, and goes over their K classes in tiles of BLOCK. Where one tile holds
them all, its loops run once and its values stay in registers from one pass to the next; the
kernels call that *resident*. Otherwise each pass reads or computes its values again.
"""

import triton
import triton.language as tl


@triton.jit
def own_samples(samples: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    sample = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return sample, sample < samples


@triton.jit
def tile(
    row: tl.tensor, live: tl.tensor, start: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The classes, offsets and mask of one tile of a contiguous [rows, K] tensor."""
    classes = start + tl.arange(0, BLOCK)[None, :]
    return classes, row * K + classes, live & (classes < K)


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def row_max(values: tl.tensor) -> tl.tensor:
    return tl.max(values, 1, keep_dims=True)


@triton.jit
def load(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def load_gradient(
    pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, BROADCAST: tl.constexpr
) -> tl.tensor:
    """Zeros for an absent gradient; one value everywhere for that of a plain sum."""
    if pointer is None:
        values = tl.zeros(offsets.shape, tl.float32)
    elif BROADCAST:
        values = tl.where(mask, tl.load(pointer).to(tl.float32), 0.0)
    else:
        values = load(pointer, offsets, mask)
    return values


@triton.jit
def log1p_ratio(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """log(1 + numerator / denominator) for a ratio in [0, 1], as in csrc/rows/evidence.h."""
    s = numerator / (2.0 * denominator + numerator)
    s2 = s * s
    return s * (((s2 * 0.339977017 + 0.396337851) * s2 + 0.666735584) * s2 + 2.0)


@triton.jit
def load_evidence(logits: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Softplus and its derivative. Both are zero on padding lanes."""
    z = tl.load(logits + offsets, mask, other=-float("inf")).to(tl.float32)
    decay = tl.exp(-tl.abs(z))
    evidence = tl.maximum(z, 0.0) + log1p_ratio(decay, 1.0)
    return evidence, tl.where(z < 0.0, decay, 1.0) / (decay + 1.0)
