"""Accuracy by exit and by budget, under any fusion rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gcdm_fast.analysis.chunks import Logits, Samples, Validation
from gcdm_fast.analysis.intervals import Difference, Hits, accuracy_by_exit, differences_by_exit
from gcdm_fast.analysis.rules import FITTERS, Rule, make_rule, outcomes_of
from gcdm_fast.errors import InputError
from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.inference.curve import Fold, halves, sweep
from gcdm_fast.ops.decision import Score


@dataclass(frozen=True)
class Anytime:
    """Top-1 in percent by exit, alone and fused with the exits before, and the gain from fusing."""

    plain: list[float]
    fused: list[float]
    gain: list[Difference]

    @classmethod
    def of(cls, plain: Hits, fused: Hits) -> "Anytime":
        gain = differences_by_exit(fused, plain)
        return cls(accuracy_by_exit(plain), accuracy_by_exit(fused), gain)


@dataclass(frozen=True)
class CurvePoint:
    """With exit c taking a share in proportion to `ratio`^c: an image's mean costs, and top-1."""

    ratio: float
    macs: float
    seconds: float | None
    accuracy: float


class Trial(NamedTuple):
    """A rule's hits `[C, N]`, and the folds that its budget curve is made from."""

    hits: Hits
    folds: list[Fold]

    @classmethod
    def of(
        cls, test: Samples, rule: str | Rule, validation: Samples | None, score: Score = "margin"
    ) -> "Trial":
        """Nothing that scores an image has been fitted to it."""
        if validation is not None:
            fold = _fold(rule, validation, test, score)
            return cls(fold[1].correct, [fold])
        if not (isinstance(rule, str) and rule in FITTERS):
            outcomes = outcomes_of(test, make_rule(rule, None, score))
            return cls(outcomes.correct, halves(outcomes))
        folds = [_fold(rule, fitting, scored, score) for fitting, scored in halves(test)]
        hits = np.empty((test.exits, len(test)), dtype=bool)
        hits[:, 1::2], hits[:, ::2] = (scored.correct for _, scored in folds)
        return cls(hits, folds)

    def curve(self, macs: Sequence[float], seconds: Sequence[float] | None) -> list[CurvePoint]:
        return [
            CurvePoint(
                p.ratio, p.mean(macs), None if seconds is None else p.mean(seconds), p.accuracy
            )
            for p in sweep(self.folds)
        ]


def _fold(
    rule: str | Rule, fitting: Samples, scored: Samples, score: Score
) -> tuple[Outcomes, Outcomes]:
    fitted = make_rule(rule, fitting, score)
    return outcomes_of(fitting, fitted), outcomes_of(scored, fitted)


def hits_by_exit(
    logits: Logits, labels: Tensor, rule: str | Rule = "cdm", validation: Validation | None = None
) -> Hits:
    """Whether `rule` is right at each exit on each sample: booleans `[C, N]`.

    `rule` is one of `RULES`, or a function from logits `[C, B, K]` to labels and confidences
    `[C, B]`. A fitted rule is fitted on `validation`, held-out (logits, labels). Without that,
    every second sample is scored by a rule fitted on the others, and the reverse.
    """
    test = Samples.of(logits, labels)
    return Trial.of(test, rule, test.held_out(validation)).hits


def anytime_accuracy(
    logits: Logits, labels: Tensor, rule: str | Rule = "cdm", validation: Validation | None = None
) -> Anytime:
    """Each exit's top-1 alone and under `rule`, with a paired 95% interval for the gain.

    The arguments are those of `hits_by_exit`.
    """
    fused = hits_by_exit(logits, labels, rule, validation)
    return Anytime.of(hits_by_exit(logits, labels, "plain"), fused)


def rule_curve(
    logits: Logits,
    labels: Tensor,
    macs: Sequence[float],
    rule: str | Rule = "cdm",
    validation: Validation | None = None,
    *,
    seconds: Sequence[float] | None = None,
    score: Score = "margin",
) -> list[CurvePoint]:
    """The budget curve when `rule` both answers and decides which samples leave.

    `macs` and `seconds` are what an image costs up to each exit. Thresholds are set on the samples
    that `hits_by_exit` fits on. `score` is the confidence of "plain" and "cdm".
    """
    test = Samples.of(logits, labels)
    check_costs(test.exits, macs, seconds)
    return Trial.of(test, rule, test.held_out(validation), score).curve(macs, seconds)


def accuracy_at(curve: Sequence[CurvePoint], macs: float) -> float | None:
    """Top-1 at these mean MACs, between the two nearest points; None if the curve misses them."""
    costs, accuracies = zip(*sorted((p.macs, p.accuracy) for p in curve), strict=True)
    return float(np.interp(macs, costs, accuracies)) if costs[0] <= macs <= costs[-1] else None


def check_costs(exits: int, macs: Sequence[float] | None, seconds: Sequence[float] | None) -> None:
    if macs is None and seconds is not None:
        raise InputError("seconds need macs to go with them")
    for name, costs in {"macs": macs, "seconds": seconds}.items():
        if costs is not None and (len(costs) != exits or not all(0 <= c < math.inf for c in costs)):
            raise InputError(f"{name} must be {exits} costs, one for each exit; got {list(costs)}")
