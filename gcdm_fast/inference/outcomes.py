"""How sure and how right each exit is on some images: all that thresholds are set from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.ops import decide
from gcdm_fast.ops.decision import Decision, Score

Loader = Iterable[tuple[Tensor, Tensor]]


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

    def exits(self, thresholds: Sequence[float]) -> NDArray[np.intp]:
        """Where each sample leaves: the engine's answer, simulated."""
        exits = np.zeros(len(self), dtype=np.intp)
        running = np.ones(len(self), dtype=bool)
        for confidence, threshold in zip(self.confidence[:-1], thresholds, strict=True):
            running &= ~(confidence >= threshold)
            exits += running
        return exits

    def correct_at(self, exits: NDArray[np.intp]) -> NDArray[np.bool_]:
        return self.correct[exits, np.arange(len(self))]


def decide_alone(logits: Tensor, score: Score = "margin") -> Decision:
    """`decide` with no fusion: each exit of `[C, B, K]` as if it were the first."""
    decision = decide(logits.flatten(0, 1)[None], score)
    return Decision(*(field.view(logits.shape[:2]) for field in decision))


def labelled_logits(runtimes: Runtimes, loader: Loader) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's logits, and its checked labels on their device."""
    is_empty = True
    for images, labels in loader:
        logits = runtimes.logits(images)
        yield logits, checked_labels(labels, *logits.shape[1:]).to(logits.device)
        is_empty = is_empty and not len(images)
    if is_empty:
        raise InputError("the loader gave no images")


def checked_labels(labels: Tensor, batch: int, classes: int) -> Tensor:
    if not isinstance(labels, Tensor):
        labels = torch.as_tensor(labels, device="cpu")
    if labels.shape != (batch,) or labels.is_floating_point():
        raise InputError(
            f"labels must be {batch} integers, one for each image; "
            f"got {labels.dtype}, {list(labels.shape)}"
        )
    labels = labels.long()
    outside = labels[(labels < 0) | (labels >= classes)]
    if len(outside):
        raise InputError(f"got the label {int(outside[0])}, but the model has {classes} classes")
    return labels
