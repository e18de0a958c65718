"""Accuracy against mean MACs, over the paper's sweep of exit shares."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.thresholds import geometric

RATIOS = tuple(step / 20 for step in range(1, 40))

Fold = tuple[Outcomes, Outcomes]  # Those to set the thresholds on, and those to score.


class _Sliceable(Protocol):
    def __getitem__(self, samples: slice, /) -> Self: ...


class SweepPoint(NamedTuple):
    """How many samples leave at each exit, and their top-1 in percent."""

    ratio: float
    leaving: NDArray[np.intp]
    accuracy: float

    def mean(self, costs: Sequence[float]) -> float:
        """A sample's mean cost, given the cost of leaving at each exit."""
        return float(np.average(np.asarray(costs, dtype=np.float64), weights=self.leaving))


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
    folds = halves(outcomes) if held_out is None else [(held_out, outcomes)]
    return [BudgetPoint(point.ratio, point.mean(macs), point.accuracy) for point in sweep(folds)]


def halves[Samples: "_Sliceable"](samples: Samples) -> list[tuple[Samples, Samples]]:
    """Two folds: fit on the even samples and score the odd ones, then the reverse."""
    even, odd = samples[::2], samples[1::2]
    return [(even, odd), (odd, even)]


def sweep(folds: Sequence[Fold]) -> Iterator[SweepPoint]:
    """For each of `RATIOS`, what becomes of all the folds' scored samples."""
    exit_count = len(folds[0][0].confidence)
    unpriced = np.ones(exit_count)
    for ratio in RATIOS:
        leaving, hits = np.zeros(exit_count, dtype=np.intp), 0
        for fitting, scored in folds:
            exits = scored.exits(geometric(fitting, unpriced, math.log(ratio)))
            leaving += np.bincount(exits, minlength=exit_count)
            hits += int(np.count_nonzero(scored.correct_at(exits)))
        yield SweepPoint(ratio, leaving, 100 * hits / int(leaving.sum()))
