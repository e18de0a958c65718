"""Accuracy by exit, with and without fusion."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from gcdm_fast.inference.folding import inference_copy
from gcdm_fast.models import MultiExitModel
from gcdm_fast.ops import fuse


@dataclass(frozen=True)
class Evaluation:
    """Percentages of `images`, by exit. `plain` and `fused` are top-1.

    Plain is an exit's own answer; fused is that of all the exits up to it.
    """

    images: int
    plain: list[float]
    fused: list[float]
    plain_top5: list[float]
    fused_top5: list[float]


def evaluate(model: MultiExitModel, loader: Iterable[tuple[Tensor, Tensor]]) -> Evaluation:
    """Score (images, labels) batches on the model's device, in constant memory.

    The model is left as it was. Of tied classes the lowest index wins, and an answer with a NaN
    counts as wrong.
    """
    if not isinstance(model, MultiExitModel):
        raise TypeError(f"model must be a MultiExitModel (unwrapped), got {type(model).__name__}")
    weight = next(model.parameters())
    folded = inference_copy(model)
    images_seen = 0
    with torch.inference_mode():
        hits = torch.zeros(4, model.num_exits, dtype=torch.int64, device=weight.device)
        for images, labels in loader:
            labels = _checked(labels, len(images), model.num_classes).to(weight.device)
            dtype = weight.dtype if images.is_floating_point() else None
            logits = folded(images.to(weight.device, dtype))
            ranks = torch.stack([_rank(logits, labels), _rank(fuse(logits).evidence, labels)])
            hits += torch.cat([ranks < 1, ranks < 5]).sum(dim=-1)
            images_seen += len(labels)
    if not images_seen:
        raise ValueError("the loader gave no images")
    percentages = ([100 * count / images_seen for count in row] for row in hits.tolist())
    return Evaluation(images_seen, *percentages)


def _checked(labels: Tensor, batch: int, classes: int) -> Tensor:
    labels = torch.as_tensor(labels)
    if labels.shape != (batch,) or labels.is_floating_point():
        raise ValueError(
            f"labels must be {batch} integers, one for each image; "
            f"got {labels.dtype}, {list(labels.shape)}"
        )
    labels = labels.long()
    outside = labels[(labels < 0) | (labels >= classes)]
    if len(outside):
        raise ValueError(f"got the label {int(outside[0])}, but the model has {classes} classes")
    return labels


def _rank(scores: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before the true one: `[C, B]`, from scores `[C, B, K]`."""
    true_score = scores.take_along_dim(labels.view(1, -1, 1), dim=-1)
    wins_ties = torch.arange(scores.shape[-1], device=scores.device) < labels[:, None]
    rank = torch.where(wins_ties, scores >= true_score, scores > true_score).sum(dim=-1)
    return rank.masked_fill(scores.isnan().any(dim=-1), torch.iinfo(rank.dtype).max)
