"""Accuracy against mean MACs, over the paper's sweep of exit shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gcdm_fast.inference.outcomes import Outcomes
from gcdm_fast.inference.thresholds import geometric

RATIOS = tuple(step / 20 for step in range(1, 40))


@dataclass(frozen=True)
class BudgetPoint:
    """With exit c taking a share in proportion to `ratio`^c: mean MACs, and top-1 in percent."""

    ratio: float
    macs: float
    accuracy: float


def budget_curve(
    outcomes: Outcomes, macs: Sequence[int], held_out: Outcomes | None = None
) -> list[BudgetPoint]:
    """Score `outcomes` with thresholds set on `held_out`.

    Without it, every second sample is scored with thresholds set on the others, and the reverse.
    """
    if held_out is None:
        even, odd = outcomes[::2], outcomes[1::2]
        pairs = [(even, odd), (odd, even)]
    else:
        pairs = [(held_out, outcomes)]
    costs = np.asarray(macs, dtype=np.float64)
    points = []
    for ratio in RATIOS:
        spent, hits = 0.0, 0
        for fitting, scored in pairs:
            exits = scored.exits(geometric(fitting, costs, math.log(ratio)))
            spent += float(costs[exits].sum())
            hits += int(np.count_nonzero(scored.correct_at(exits)))
        points.append(BudgetPoint(ratio, spent / len(outcomes), 100 * hits / len(outcomes)))
    return points
