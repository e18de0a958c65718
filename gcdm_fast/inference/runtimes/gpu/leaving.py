"""Lets samples leave with no word to the host."""

import triton
import triton.language as tl

from gcdm_fast.ops.backends.triton.overlap import await_inputs


@triton.jit(do_not_specialize=["exit", "slots"])
def leave_kernel(
    running: tl.tensor,
    staying: tl.tensor,
    label: tl.tensor,
    confidence: tl.tensor,
    uncertainty: tl.tensor,
    # [2, slots] each: the labels and exits, and the confidences and uncertainties.
    integers: tl.tensor,
    floats: tl.tensor,
    threshold: tl.tensor,
    exit: tl.tensor,
    slots: tl.tensor,
    MOST_SLOTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Records the answers, and lists the samples that stay. A list starts with its length."""
    await_inputs(OVERLAPS)
    position = tl.arange(0, MOST_SLOTS)
    live = position < tl.load(running)
    slot = tl.load(running + 1 + position, live, 0)
    score = tl.load(confidence + slot, live)
    tl.store(integers + slot, tl.load(label + slot, live), live)
    tl.store(integers + slots + slot, exit, live)
    tl.store(floats + slot, score, live)
    tl.store(floats + slots + slot, tl.load(uncertainty + slot, live), live)
    # Written so that a NaN goes on.
    stays = live & ~(score >= threshold)
    tl.store(staying + tl.cumsum(stays.to(tl.int32)), slot, stays)
    tl.store(staying, tl.sum(stays.to(tl.int32)))
