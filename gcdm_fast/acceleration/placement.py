"""Keeps the few exits, and the rule, that save the most."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gcdm_fast.acceleration.request import Request
from gcdm_fast.exits.choice import rules_for
from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.exits.thresholds import equal_risk, within_budget
from gcdm_fast.models import MultiExitModel

EFFORTS = np.linspace(9, -2, 67)
_MOST_EXITS = 4
# An exit must gain this share, which is more than timings scatter.
_LEAST_GAIN = 0.015
# Most answers that change were wrong before too, or become right.
_CHANGES_PER_DROP = 3


@dataclass(frozen=True)
class Costs:
    """Of an image, at each exit: the network's own part up to it, and the exit's head."""

    trunk: NDArray[np.float64]
    heads: NDArray[np.float64]

    @classmethod
    def parted(cls, model: MultiExitModel, totals: Sequence[float], plain: float) -> "Costs":
        """From those with all the heads, and that of the network with none."""
        sizes = [
            sum(p.numel() for p in stage.get_submodule("head").parameters())
            for stage in model.stages
        ]
        # Half for pooling and deciding, and half by the weights.
        shares = np.array([size + np.mean(sizes[:-1]) for size in sizes[:-1]] + [0])
        heads = shares / shares.sum() * max(totals[-1] - plain, 0.002 * plain * len(shares))
        return cls(np.maximum(np.array(totals) - np.cumsum(heads), 0), heads)

    def keeping(self, exits: list[int]) -> NDArray[np.float64]:
        return self.trunk[exits] + np.cumsum(self.heads[exits])


def agreement_of(rule: ExitRule, logits: Tensor, answers: Tensor) -> Outcomes:
    """With the network's own answers for labels."""
    return Outcomes.from_answers(*rule.decide(logits)[:2], answers)


def best_exits(outcomes: Outcomes, costs: Costs, request: Request) -> list[int]:
    """The early ones to keep, added one at a time while each gains enough."""
    last = len(outcomes.confidence) - 1

    def price(early: list[int]) -> float:
        kept = [*sorted(early), last]
        some = Outcomes(outcomes.confidence[kept], outcomes.correct[kept])
        return _price(some, costs.keeping(kept), request)

    chosen: list[int] = []
    while len(chosen) < min(_MOST_EXITS, last):
        more = min(([*chosen, new] for new in range(last) if new not in chosen), key=price)
        if price(more) > (1 - _LEAST_GAIN) * price(chosen):
            break
        chosen = more
    # The first choices were made without the later ones.
    for old in list(chosen):
        others = [one for one in chosen if one != old]
        chosen = min(([*others, new] for new in range(last) if new not in others), key=price)
    return sorted(chosen)


def best_rule(logits: Tensor, costs: NDArray[np.float64], request: Request) -> ExitRule:
    """Its last exit is always the network's own answer."""
    answers = logits[-1].argmax(-1)
    rules = rules_for(request.rule, logits, answers, "margin", keeps_last=True)
    return min(rules, key=lambda rule: _price(agreement_of(rule, logits, answers), costs, request))


def _price(agreement: Outcomes, costs: NDArray[np.float64], request: Request) -> float:
    """With a budget, the share of the answers that change. Else the mean cost, at about as many
    changes as the promise allows: at several, since one would be a noisy guide."""
    if request.drop is None:
        assert request.budget is not None
        if (least := costs[0] / costs[-1]) > request.budget:
            return float(1 + least)
        exits = agreement.exits(
            within_budget(equal_risk, agreement, costs / costs[-1], request.budget)
        )
        return float(1 - agreement.correct_at(exits).mean())
    curve = [agreement.exits(equal_risk(agreement, costs, effort)) for effort in EFFORTS]
    changed = [0, *(1 - agreement.correct_at(exits).mean() for exits in curve)]
    spent = [costs[-1], *(costs[exits].mean() for exits in curve)]
    allowed = request.drop * (_CHANGES_PER_DROP if request.needs_labels else 0.75)
    levels = allowed * np.linspace(0.5, 1.5, 7)
    return float(np.interp(levels, np.maximum.accumulate(changed), spent).mean())
