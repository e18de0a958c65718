"""How sure and how right each exit is on some images: all that thresholds are set from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.ops import decide
from gcdm_fast.ops.decision import Decision, Score


@dataclass(frozen=True)
class Outcomes:
    """`confidence` and `correct` are `[C, N]`. A sample with a NaN is wrong, and never leaves."""

    confidence: NDArray[np.float32]
    correct: NDArray[np.bool_]

    @classmethod
    def from_logits(
        cls, logits: Tensor, labels: Tensor, score: Score = "margin", *, fused: bool = True
    ) -> "Outcomes":
        """From logits `[C, N, K]` and labels `[N]`; unless `fused`, each exit decides alone."""
        decision = decide(logits, score) if fused else decide_alone(logits, score)
        return cls.from_answers(decision.label, decision.confidence, labels)

    @classmethod
    def from_answers(cls, label: Tensor, confidence: Tensor, labels: Tensor) -> "Outcomes":
        """From each exit's `label` and `confidence` `[C, N]`, and the true `labels` `[N]`."""
        confidence = confidence.cpu()
        correct = (label.cpu() == labels.cpu()) & ~confidence.isnan()
        return cls(confidence.float().numpy(), correct.numpy())

    @classmethod
    def join(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        confidence = np.concatenate([part.confidence for part in parts], axis=1)
        return cls(confidence, np.concatenate([part.correct for part in parts], axis=1))

    def __len__(self) -> int:
        return len(self.confidence[0])

    def __getitem__(self, samples: slice | NDArray[np.intp]) -> "Outcomes":
        return Outcomes(self.confidence[:, samples].copy(), self.correct[:, samples].copy())

    @cached_property
    def ranking(self) -> list[NDArray[np.intp]]:
        """Each exit's samples, the most confident first, without those that have a NaN."""
        orders = np.argsort(-self.confidence, axis=1)
        counts = (~np.isnan(self.confidence)).sum(axis=1)
        return [order[:count] for order, count in zip(orders, counts, strict=True)]

    @cached_property
    def error_odds(self) -> NDArray[np.float64]:
        """`[C, 2]`: each exit's log odds of being wrong, as a falling line in its confidence."""
        return np.array([*map(_falling_logistic, self.confidence, ~self.correct)])

    def exits(self, thresholds: Sequence[float]) -> NDArray[np.intp]:
        """Where each sample leaves: the engine's answer, simulated."""
        exits = np.zeros(len(self), dtype=np.intp)
        running = np.ones(len(self), dtype=bool)
        for confidence, threshold in zip(self.confidence[:-1], thresholds, strict=True):
            running &= ~ExitRule.leaves(confidence, threshold)
            exits += running
        return exits

    def correct_at(self, exits: NDArray[np.intp]) -> NDArray[np.bool_]:
        return self.correct[exits, np.arange(len(self))]


def decide_alone(logits: Tensor, score: Score = "margin") -> Decision:
    """`decide` with no fusion: each exit of `[C, B, K]` as if it were the first."""
    decision = decide(logits.flatten(0, 1)[None], score)
    return Decision(*(field.view(logits.shape[:2]) for field in decision))


def _falling_logistic(confidence: NDArray[np.float32], wrong: NDArray[np.bool_]) -> Any:
    """The intercept and the slope, by Newton's method. A prior holds them where errors are few."""
    usable = np.isfinite(confidence)
    unit = max(float(np.mean(confidence[usable])), 1e-12) if usable.any() else 1.0
    inputs = np.stack([np.ones(usable.sum()), confidence[usable] / unit], 1)
    prior, pull = np.array([0.0, -3.0]), 0.3 * np.eye(2)
    line = prior.copy()
    for _ in range(20):
        chance = 0.5 + 0.5 * np.tanh(inputs @ line / 2)
        slope = inputs.T @ (chance - wrong[usable]) + pull @ (line - prior)
        curvature = inputs.T * (chance * (1 - chance)) @ inputs + pull
        line -= np.clip(np.linalg.solve(curvature, slope), -1, 1)
    return line[0], min(line[1], -0.1) / unit
