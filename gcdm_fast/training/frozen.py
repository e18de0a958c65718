"""Training new heads on a frozen backbone, which then runs only once for each view of an image."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gcdm_fast.data.batches import TrainingBatches
from gcdm_fast.models import Features, MultiExitModel
from gcdm_fast.models.attached_layers import GridPool, Part
from gcdm_fast.models.changes import UndescribableError
from gcdm_fast.models.copying import has_backward_hook, has_forward_hook
from gcdm_fast.models.reopening import changes_of
from gcdm_fast.row_cache import MEMORY_LIMIT, RowCache
from gcdm_fast.training.hardware import autocast
from gcdm_fast.training.plain import PlainNetwork

# Later epochs shuffle these again. Of any two, one is mirrored.
VIEWS = 6

Half = Callable[[Tensor], Tensor]


def has_fixed_features(model: MultiExitModel) -> bool:
    if not getattr(model.config, "frozen", False) or model.config.collaborative:
        return False
    if any(has_forward_hook(m) or has_backward_hook(m) for m in model.modules()):
        return False
    parts = [module for module in model.modules() if isinstance(module, Part)]
    if any(p.requires_grad for part in parts for p in part.parameters()):
        return False
    try:
        return not changes_of(model)
    except UndescribableError:
        # Of a backbone that is its owner's code, only the heads need be ours.
        return type(model).forward is MultiExitModel.forward and not model.config.is_buildable


class Heads(PlainNetwork):
    """Takes what `fixed_features` gives, in place of images."""

    def forward(self, features: Tensor) -> Tensor:
        stages: Any = self.model.stages
        pieces = features.split(self.widths, 1)
        with autocast(features.device, self.dtype):
            pooled = [_halves(s.head.pool)[1](x) for s, x in zip(stages, pieces, strict=True)]
            return torch.stack([s.head.linear(x) for s, x in zip(stages, pooled, strict=True)])

    @torch.no_grad()
    def fixed_features(self, images: Tensor) -> Tensor:
        """All that the heads read, side by side: `[B, width]`."""
        stages: Any = self.model.stages
        features: Features = (images.contiguous(memory_format=self.layout),)
        pieces = []
        with autocast(images.device, self.dtype):
            for stage in stages:
                features, read = stage.body(features)
                pieces.append(_halves(stage.head.pool)[0](read).float())
        self.widths = [piece.shape[1] for piece in pieces]
        return torch.cat(pieces, 1)


def _halves(pool: nn.Module) -> tuple[Half, Half]:
    """The part of a head's pooling that never changes, and the part that trains."""
    if isinstance(pool, GridPool):
        return pool.summary, pool.from_summary
    if isinstance(pool, nn.Sequential):
        return pool[:-1], pool[-1]
    return pool, lambda pooled: pooled


class FeatureBatches:
    """As `TrainingBatches`, and like them they depend only on the seed, the epoch and the step."""

    def __init__(self, batches: TrainingBatches, heads: Heads, stack: ExitStack) -> None:
        self._batches, self._heads, self._stack = batches, heads, stack
        self.batch_size = batches.batch_size
        self._views: dict[int, tuple[RowCache, Tensor]] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        if epoch < VIEWS:
            yield from self._computing(epoch, first_step)
            return
        if (view := epoch % VIEWS) not in self._views:  # as after a resume
            for _ in self._computing(view, 0):
                pass
        cache, labels = self._views[view]
        order = np.random.default_rng([self._batches.seed, epoch]).permutation(len(labels))
        for rows in np.split(order, len(self))[first_step:]:
            yield cache.take(rows).to(labels.device), labels[rows]

    def _computing(self, view: int, first_step: int) -> Iterator[tuple[Tensor, Tensor]]:
        cache = self._stack.enter_context(RowCache(memory_limit=MEMORY_LIMIT // VIEWS))
        all_labels = []
        for images, labels in self._batches.epoch(view, first_step):
            features = self._heads.fixed_features(images)
            cache.append(features)
            all_labels.append(labels)
            # Before the last yield, after which the caller need not come back.
            if len(all_labels) == len(self):
                self._views[view] = cache, torch.cat(all_labels)
            yield features, labels
