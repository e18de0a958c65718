"""Finds cheap thresholds whose accuracy drop on new data is bounded with a stated confidence.

This is fixed-sequence testing, as in Learn then Test (Angelopoulos et al., 2021): candidates are
tested from the dearest to the cheapest, on samples that they were not fitted to, until one fails.
Only the first that is too poor can pass by chance, so testing many costs no confidence.
"""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.thresholds import Family, geometric, never

_EFFORTS = np.linspace(6, -6, 161)
_FITTING_SHARE = 0.15
# By this many standard errors another family must beat the geometric shares, to be tested for them.
_CLEAR_LEAD = 3

_Rival = tuple[float, list[float]]  # A mean cost, and the thresholds that have it.


def fitting_and_testing(count: int) -> list[NDArray[np.intp]]:
    """The samples that may be chosen on, and those that then test the choice."""
    shuffled = np.random.default_rng(0).permutation(count)
    return np.split(shuffled, [math.ceil(_FITTING_SHARE * count)])


def within_accuracy_drop(
    family: Family,
    outcomes: Outcomes,
    costs: NDArray[np.float64],
    drop: float,
    confidence: float,
    baseline: NDArray[np.bool_] | None = None,
) -> list[float] | None:
    """The drop is from `baseline`, or else the last exit. None if not even that exit holds it."""
    parts = fitting_and_testing(len(outcomes))
    fitting, testing = (outcomes[part] for part in parts)
    before = testing.correct[-1] if baseline is None else baseline[parts[1]]
    at_the_end = changes(before, testing.correct[-1])
    if baseline is not None and not drop_is_below(drop, *at_the_end, len(testing), confidence):
        return None
    others = [] if family is geometric else [family(fitting, costs, e) for e in _EFFORTS]
    rivals = [(float(costs[fitting.exits(other)].mean()), other) for other in others]
    best, best_cost = never(len(costs)), 1.0
    for effort in _EFFORTS:
        thresholds = geometric(fitting, costs, effort)
        # The first candidate that saves anything is the default's, so that both pass or fail.
        if rivals and best_cost < 1:
            thresholds = _better_at_no_more_cost(thresholds, rivals, fitting, costs)
        exits = testing.exits(thresholds)
        lost, gained = changes(before, testing.correct_at(exits))
        if not drop_is_below(drop, lost, gained, len(testing), confidence):
            break
        if (cost := costs[exits].mean()) < best_cost:
            best, best_cost = thresholds, cost
    return best


def _better_at_no_more_cost(
    usual: list[float], rivals: list[_Rival], outcomes: Outcomes, costs: NDArray[np.float64]
) -> list[float]:
    exits = outcomes.exits(usual)
    cost = costs[exits].mean()
    _, other = max((rival for rival in rivals if rival[0] <= cost), default=(cost, usual))
    lost, gained = changes(outcomes.correct_at(exits), outcomes.correct_at(outcomes.exits(other)))
    return other if gained - lost > _CLEAR_LEAD * math.sqrt(gained + lost) else usual


def changes(before: NDArray[np.bool_], after: NDArray[np.bool_]) -> tuple[int, int]:
    """How many right answers are lost, and how many gained."""
    return int(np.count_nonzero(before & ~after)), int(np.count_nonzero(after & ~before))


def drop_is_below(drop: float, lost: int, gained: int, samples: int, confidence: float) -> bool:
    """Tango's score test for paired proportions (1998), with a continuity correction."""
    if not samples:
        return False
    linear = (2 * samples - lost + gained) * drop - lost - gained
    root = math.sqrt(linear**2 + 8 * samples * gained * drop * (1 - drop))
    # The likeliest chance of a gain, if the drop were just at its limit.
    gain_rate = (root - linear) / (4 * samples)
    spread = math.sqrt(samples * (2 * gain_rate + drop * (1 - drop)))
    return lost - gained + 0.5 + NormalDist().inv_cdf(confidence) * spread < samples * drop
