"""Finds cheap thresholds whose accuracy drop on new data is bounded with a stated confidence.

This is fixed-sequence testing, as in Learn then Test (Angelopoulos et al., 2021): candidates are
tested from the dearest to the cheapest, on samples that they were not fitted to, until one fails.
Only the first that is too poor can pass by chance, so testing many costs no confidence.
"""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from gcdm_fast.inference.outcomes import Outcomes
from gcdm_fast.inference.thresholds import Family, never

_EFFORTS = np.linspace(6, -6, 161)


def within_accuracy_drop(
    family: Family,
    fitting_share: float,
    outcomes: Outcomes,
    costs: NDArray[np.float64],
    drop: float,
    confidence: float,
) -> list[float]:
    shuffled = np.random.default_rng(0).permutation(len(outcomes))
    fitting, testing = (
        outcomes[part] for part in np.split(shuffled, [math.ceil(fitting_share * len(outcomes))])
    )
    best, best_cost = never(len(costs)), 1.0
    for effort in _EFFORTS:
        thresholds = family(fitting, costs, effort)
        exits = testing.exits(thresholds)
        early, full = testing.correct_at(exits), testing.correct[-1]
        lost, gained = int(np.count_nonzero(full & ~early)), int(np.count_nonzero(early & ~full))
        if not drop_is_below(drop, lost, gained, len(testing), confidence):
            break
        if (cost := costs[exits].mean()) < best_cost:
            best, best_cost = thresholds, cost
    return best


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
