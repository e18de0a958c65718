"""Puts the settings in order on some images, and tests them in that order on others.

The order is fixed before the test, and testing stops at the first failure. So every setting that
passes keeps the promise, with the stated confidence for all of them together.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gcdm_fast.acceleration.heads import as_logits
from gcdm_fast.acceleration.images import Batch
from gcdm_fast.acceleration.placement import EFFORTS
from gcdm_fast.acceleration.request import Request
from gcdm_fast.errors import InputError
from gcdm_fast.exits.guarantee import changes, drop_is_below
from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.exits.thresholds import equal_risk, never, within_budget
from gcdm_fast.inference.runtimes import Runtimes

_HALF_A_POINT = 0.005


@dataclass(frozen=True)
class Way:
    """A model at a precision. The first of all is always the network itself, in float32."""

    runtimes: Runtimes
    rule: ExitRule
    seconds: NDArray[np.float64]
    macs: NDArray[np.float64]  # as shares of the network's own


class Setting(NamedTuple):
    way: int
    thresholds: list[float]


@dataclass(frozen=True)
class Trial:
    """What each way answers on some images, `[C, N]`.

    Attributes:
        regret: How much less likely the network finds that answer than its own.
    """

    labels: NDArray[np.int64]
    answers: list[NDArray[np.int64]]
    confidence: list[NDArray[np.float32]]
    regret: list[NDArray[np.float32]]

    @classmethod
    def of(cls, ways: Sequence[Way], batches: Iterable[Batch]) -> "Trial":
        labels, parts = [], []
        for batch in (batch for batch in batches if len(batch.labels)):
            logits = [way.runtimes.logits(batch.images) for way in ways]
            decisions = [way.rule.decide(own) for way, own in zip(ways, logits, strict=True)]
            if decisions[0].confidence[-1].isnan().any():
                raise InputError("the network's outputs are not finite for some of the images")
            chances = as_logits(logits[0][-1]).softmax(-1)
            regrets = [chances.amax(-1) - chances.gather(1, d.label.t()).t() for d in decisions]
            labels.append(batch.labels)
            parts.append([(*d[:2], r) for d, r in zip(decisions, regrets, strict=True)])
        if not labels:
            raise InputError("no images are left to test on: `held_out` only repeats `images`")
        joined = [
            [
                torch.cat([part[way][field] for part in parts], 1).cpu().numpy()
                for way in range(len(ways))
            ]
            for field in range(3)
        ]
        return cls(torch.cat(labels).numpy(), *joined)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def own(self) -> NDArray[np.int64]:
        """The network's answers."""
        answers: NDArray[np.int64] = self.answers[0][-1]
        return answers

    def agreement(self, way: int) -> Outcomes:
        return Outcomes(self.confidence[way], self.answers[way] == self.own)

    def exits(self, setting: Setting) -> NDArray[np.intp]:
        return self.agreement(setting.way).exits(setting.thresholds)

    def at_exits(
        self, values: Sequence[NDArray[np.generic]], setting: Setting
    ) -> NDArray[np.generic]:
        return values[setting.way][self.exits(setting), np.arange(len(self))]

    def changed(self, setting: Setting) -> float:
        return float(np.mean(self.at_exits(self.answers, setting) != self.own))

    def seconds(self, ways: Sequence[Way], setting: Setting) -> float:
        return float(ways[setting.way].seconds[self.exits(setting)].mean())


def in_order(ways: Sequence[Way], choosing: Trial, request: Request, tested: int) -> list[Setting]:
    """From the safest on, each faster than all before it."""
    deviations, rated = NormalDist().inv_cdf(request.confidence), []
    for index, way in enumerate(ways):
        agreement, exits = choosing.agreement(index), len(way.seconds)
        efforts = EFFORTS if exits > 1 else EFFORTS[:0]
        for thresholds in (never(exits), *(equal_risk(agreement, way.seconds, e) for e in efforts)):
            setting = Setting(index, thresholds)
            # Counts of a few images move in jumps, which the fitted odds smooth out.
            risk = (choosing.changed(setting) + _expected_changes(agreement, thresholds)) / 2
            if request.needs_labels:
                regret = choosing.at_exits(choosing.regret, setting).astype(float).mean()
                risk = (regret + risk) / 4 + deviations * math.sqrt(risk / tested)
            rated.append((risk, choosing.seconds(ways, setting), setting))
    order, fastest = [], rated[0][1]
    for _, seconds, setting in sorted(rated[1:], key=lambda one: one[:2]):
        if seconds < fastest:
            order.append(setting)
            fastest = seconds
    return order


def passing(
    order: Sequence[Setting], testing: Trial, request: Request, times_as_many: int = 1
) -> list[Setting]:
    """With `times_as_many`, those that would pass on that many times as many such images."""
    assert request.drop is not None
    truth = testing.labels if request.needs_labels else testing.own
    passed = []
    for setting in order:
        counts = (
            *changes(testing.own == truth, testing.at_exits(testing.answers, setting) == truth),
            len(truth),
        )
        lost, gained, count = (times_as_many * one for one in counts)
        if not drop_is_below(request.drop, lost, gained, count, request.confidence):
            break
        passed.append(setting)
    return passed


def on_budget(ways: Sequence[Way], trial: Trial, budget: float) -> list[Setting]:
    """Float32's, and then any faster one that changes hardly more answers."""
    fitting = [index for index, way in enumerate(ways) if way.macs[0] <= budget]
    if not fitting:
        least = min(way.macs[0] for way in ways)
        raise InputError(f"a budget of {budget} is below the first exit's cost, {least:.4f}")

    def setting(index: int) -> Setting:
        way = ways[index]
        share = min(budget / way.macs[-1], 1)
        return Setting(
            index, within_budget(equal_risk, trial.agreement(index), way.macs / way.macs[-1], share)
        )

    first, *others = map(setting, fitting)
    alike = [one for one in others if trial.changed(one) <= trial.changed(first) + _HALF_A_POINT]
    return [first, min([first, *alike], key=lambda one: trial.seconds(ways, one))]


def _expected_changes(agreement: Outcomes, thresholds: Sequence[float]) -> float:
    exits, rows = agreement.exits(thresholds), np.arange(len(agreement))
    intercepts, slopes = agreement.error_odds[exits].T
    chances = 0.5 + 0.5 * np.tanh((intercepts + slopes * agreement.confidence[exits, rows]) / 2)
    is_last = exits == len(thresholds)
    return float(np.where(is_last, ~agreement.correct_at(exits), np.nan_to_num(chances)).mean())
