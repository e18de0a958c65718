"""Counting right answers, by exit and by class."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from gcdm_fast.ops import fuse


@dataclass(frozen=True)
class Evaluation:
    """Percentages of `images`, by exit. `plain` and `fused` are top-1.

    Plain is an exit's own answer; fused is that of all the exits up to it. `balanced` is the fused
    top-1 of each class that has images, averaged over those classes.
    """

    images: int
    plain: list[float]
    fused: list[float]
    plain_top5: list[float]
    fused_top5: list[float]
    balanced: list[float]


@dataclass(frozen=True)
class ClassEvaluation(Evaluation):
    """With the last exit's fused answers by class.

    Attributes:
        recall: The percentage of each class's images that is right, or None if it has none.
        confusion: The cells of the confusion matrix that are not zero: (label, answer, images).
            The answer is -1 where the logits have a NaN.
    """

    recall: list[float | None]
    confusion: list[tuple[int, int, int]]


class Tally:
    """`counts` are all that `evaluation` needs, and add up over processes."""

    def __init__(self, exits: int, classes: int, device: torch.device) -> None:
        sizes = [4 * exits, exits * classes, classes]
        self.counts = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        hits, by_class, self._sizes = self.counts.split(sizes)
        self._hits, self._by_class = hits.view(4, exits), by_class.view(exits, classes)
        self._pairs: Counter[tuple[int, int]] = Counter()

    def add(self, logits: Tensor, labels: Tensor) -> None:
        evidence = fuse(logits).evidence
        ranks = torch.stack([_rank(logits, labels), _rank(evidence, labels)])
        self._hits += torch.cat([ranks < 1, ranks < 5]).sum(dim=-1)
        self._by_class.index_add_(1, labels, (ranks[1] < 1).long())
        self._sizes.index_add_(0, labels, torch.ones_like(labels))
        answers = evidence[-1].argmax(-1).masked_fill(evidence[-1].isnan().any(-1), -1)
        self._pairs.update(zip(labels.tolist(), answers.tolist(), strict=True))

    def evaluation(self) -> Evaluation:
        images = int(self._sizes.sum())
        overall = [[100 * count / images for count in row] for row in self._hits.tolist()]
        return Evaluation(images, *overall, *[self._recalls().nanmean(1).tolist()])

    def by_class(self) -> ClassEvaluation:
        recalls = zip(self._recalls()[-1].tolist(), self._sizes.tolist(), strict=True)
        return ClassEvaluation(
            **vars(self.evaluation()),
            recall=[recall if size else None for recall, size in recalls],
            confusion=sorted((*pair, count) for pair, count in self._pairs.items()),
        )

    def _recalls(self) -> Tensor:
        recalls: Tensor = 100 * self._by_class.cpu().double() / self._sizes.cpu()
        return recalls


def _rank(scores: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before the true one: `[C, B]`, from scores `[C, B, K]`."""
    true_score = scores.take_along_dim(labels.view(1, -1, 1), dim=-1)
    wins_ties = torch.arange(scores.shape[-1], device=scores.device) < labels[:, None]
    rank = torch.where(wins_ties, scores >= true_score, scores > true_score).sum(dim=-1)
    return rank.masked_fill(scores.isnan().any(dim=-1), torch.iinfo(rank.dtype).max)
