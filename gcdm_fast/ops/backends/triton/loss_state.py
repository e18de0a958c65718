"""What the loss and its gradient share.

The statistics are those of csrc/rows/loss_state.h, but ordered [samples, exits, statistics].
"""

import triton
import triton.language as tl

from gcdm_fast.ops import loss_options
from gcdm_fast.ops.backends import protocol
from gcdm_fast.ops.backends.triton.rows import (
    log1p_ratio,
)

IGNORED_LABEL = tl.constexpr(loss_options.IGNORED_LABEL)
NO_EVIDENTIAL = tl.constexpr(loss_options.NO_EVIDENTIAL)
SOFTMAX = tl.constexpr(loss_options.SOFTMAX)
SQUARED_ERROR = tl.constexpr(loss_options.SQUARED_ERROR)
NO_REDUCTION = tl.constexpr(loss_options.NO_REDUCTION)
MEAN = tl.constexpr(loss_options.MEAN)
EXIT_STATS = tl.constexpr(protocol.EXIT_STATS)
RATE_STATS = tl.constexpr(protocol.RATE_STATS)


@triton.jit
def load_labels(target: tl.tensor, sample: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The labels, and which samples count."""
    if target is None:
        label = tl.zeros(sample.shape, tl.int64)
    else:
        label = tl.load(target + sample, live, other=0)
    return label, live & (label != IGNORED_LABEL)


@triton.jit
def exit_weight(weights: tl.tuple, exit: tl.tensor) -> tl.tensor:
    """Weights are arguments rather than a tensor, so that no copy to the device is needed."""
    weight = 1.0
    if weights is not None:
        for other in tl.static_range(len(weights)):
            weight = tl.where(exit == other, weights[other], weight)
    return weight


@triton.jit
def softmax(
    evidence: tl.tensor,
    peak: tl.tensor,
    rate: tl.tensor,
    scale: tl.tensor,
    log_partition: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    """Probabilities, which are zero on padding lanes, and their logarithms."""
    scaled = (evidence - peak) * rate
    return tl.where(mask, tl.exp(scaled), 0.0) * scale, scaled - log_partition


@triton.jit
def log_ratios(p: tl.tensor, q: tl.tensor, log_p_over_q: tl.tensor) -> tl.tuple:
    """log(p / m) and log(q / m) for m = (p + q) / 2, exact even where p or q underflows."""
    larger = log1p_ratio(tl.abs(p - q), p + q + 1e-37)
    return larger + tl.minimum(log_p_over_q, 0.0), larger - tl.maximum(log_p_over_q, 0.0)
