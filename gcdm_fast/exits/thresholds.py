"""Families of thresholds. In each, one number, the *effort*, trades MACs for accuracy."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.rule import ExitRule

# Takes the outcomes, each exit's share of the full MACs, and the effort.
Family = Callable[[Outcomes, NDArray[np.float64], float], list[float]]

# At these efforts every sample leaves at the first exit, or as good as none leaves early.
LEAST_EFFORT, MOST_EFFORT = -20.0, 20.0
ALWAYS = float(np.finfo(np.float32).min)
_SEARCH_SWEEPS = 3
_SAVINGS_POWER = 1.0
_SMOOTHING = 0.1  # of the samples, to either side


def geometric(outcomes: Outcomes, costs: NDArray[np.float64], effort: float) -> list[float]:
    """The paper's: exit c takes a share in proportion to q^c, with log q the effort."""
    log_shares = effort * np.arange(len(costs))
    shares = np.exp(log_shares - log_shares.max())
    # Rounding the running total keeps the errors from adding up.
    gone_by = np.rint(np.cumsum(shares / shares.sum()) * len(outcomes)).astype(int)
    running = np.ones(len(outcomes), dtype=bool)
    thresholds = []
    for confidence, ranking, gone in zip(
        outcomes.confidence, outcomes.ranking, gone_by[:-1], strict=False
    ):
        ranked = confidence[ranking[running[ranking]]]
        thresholds.append(_threshold(ranked, gone - len(outcomes) + np.count_nonzero(running)))
        running &= ~ExitRule.leaves(confidence, thresholds[-1])
    return thresholds


def searched(outcomes: Outcomes, costs: NDArray[np.float64], effort: float) -> list[float]:
    """Maximises accuracy minus a price on MACs, exp(-effort), one threshold at a time."""
    rewards = outcomes.correct - math.exp(-effort) * costs[:, None]
    thresholds = never(len(costs))
    for _ in range(_SEARCH_SWEEPS):
        exits = outcomes.exits(thresholds)
        going_on = rewards[-1]
        for index in reversed(range(len(thresholds))):
            confidence, ranking = outcomes.confidence[index], outcomes.ranking[index]
            arriving = ranking[exits[ranking] >= index]
            gains = np.cumsum((rewards[index] - going_on)[arriving])
            thresholds[index] = _threshold(confidence[arriving], _best_count(gains))
            going_on = np.where(
                ExitRule.leaves(confidence, thresholds[index]), rewards[index], going_on
            )
    return thresholds


def _best_count(gains: NDArray[np.float64]) -> int:
    """How many should leave, given each count's gain. Smoothed, since the raw peak is noise."""
    reach = int(_SMOOTHING * len(gains))
    totals = np.cumsum(np.pad(np.concatenate([[0], gains]), (reach + 1, reach), mode="edge"))
    return int(np.argmax(totals[2 * reach + 1 :] - totals[: -2 * reach - 1]))


def equal_risk(outcomes: Outcomes, costs: NDArray[np.float64], effort: float) -> list[float]:
    """An image leaves where its odds of being wrong are under exp(-effort), or less if it saves
    little there. With two numbers fitted for each exit, a few hundred images are enough."""
    intercepts, slopes = outcomes.error_odds[:-1].T
    savings = np.maximum(1 - costs[:-1] / costs[-1], 1e-6)
    thresholds = (_SAVINGS_POWER * np.log(savings) - effort - intercepts) / slopes
    return [float(threshold) for threshold in thresholds.astype(np.float32)]


FAMILIES: dict[str, Family] = {"geometric": geometric, "search": searched}


def _threshold(ranked: NDArray[np.float32], count: int) -> float:
    """Lets the first `count` of these falling confidences go, and any that tie with them.

    It lies midway to the next confidence, so that rounding cannot flip a sample.
    """
    if count <= 0 or not len(ranked):
        return math.inf
    last_to_go = ranked[min(count, len(ranked)) - 1]
    staying = ranked[count:][ranked[count:] < last_to_go]
    if not len(staying):
        return ALWAYS
    midway = last_to_go / 2 + staying[0] / 2
    return float(midway if midway > staying[0] else last_to_go)


def within_budget(
    family: Family, outcomes: Outcomes, costs: NDArray[np.float64], budget: float
) -> list[float]:
    """The thresholds of the most effort whose mean cost on these outcomes is within the budget."""
    if budget >= 1:
        return never(len(costs))
    best = [ALWAYS] * (len(costs) - 1)
    low, high = LEAST_EFFORT, MOST_EFFORT
    for _ in range(24):
        effort = (low + high) / 2
        thresholds = family(outcomes, costs, effort)
        if costs[outcomes.exits(thresholds)].mean() <= budget:
            best, low = thresholds, effort
        else:
            high = effort
    return best


def never(exits: int) -> list[float]:
    return [math.inf] * (exits - 1)
