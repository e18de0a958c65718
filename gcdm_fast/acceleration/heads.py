"""Fits the new heads to the network's own probabilities, from features that are computed once."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcdm_fast.acceleration.images import NO_LABEL, Batch
from gcdm_fast.inference.copies import inference_copy
from gcdm_fast.models import Features, Head, MultiExitModel
from gcdm_fast.row_cache import MEMORY_LIMIT, RowCache

_MOST_VIEWS, _ENOUGH_ROWS, _MOST_VIEW_MACS = 6, 30_000, 6 * 10**12
_LARGEST_SHIFT = 1 / 8
_BATCH, _ROWS_FOR_STATISTICS = 128, 2000
_RATE, _DECAY, _DROPOUT, _TEMPERATURE, _LABEL_SHARE = 2e-3, 0.05, 0.2, 2.0, 0.3


def view_count(images: int | None, macs: int) -> int:
    """Few images are each seen in several ways, as far as the network's cost allows."""
    rows = min(_ENOUGH_ROWS, _MOST_VIEW_MACS // max(macs, 1))
    return min(max(rows // (images or _ENOUGH_ROWS // 3), 1), _MOST_VIEWS)


def as_logits(outputs: Tensor) -> Tensor:
    """A network may end in a softmax."""
    are_probabilities = outputs.min() >= 0 and (outputs.sum(-1) - 1).abs().max() < 1e-2
    return outputs.clamp(min=1e-12).log() if are_probabilities else outputs


class Lessons:
    """What each early head of a model would read, and what it should answer. For a `with` block."""

    def __init__(self, model: MultiExitModel, views: int, uses_labels: bool) -> None:
        self._views, self._uses_labels, self._stack = views, uses_labels, ExitStack()
        folded: Any = inference_copy(model).stages
        self._stages, self._layout = [one.stage for one in folded], folded[0].image_layout
        self._device = next(model.parameters()).device
        self._random = torch.Generator().manual_seed(0)
        limit = MEMORY_LIMIT // model.num_exits
        caches = [RowCache(torch.float16, limit) for _ in model.stages]
        *self._summaries, self._targets = map(self._stack.enter_context, caches)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __len__(self) -> int:
        return len(self._targets)

    @torch.no_grad()
    def add(self, batch: Batch) -> None:
        for view in range(self._views):
            is_mirrored = view % 2 == 1
            images = batch.images.to(self._device, copy=True)
            images = self._shifted(images) if view > 1 else images
            features: Features = (images.flip(3) if is_mirrored else images,)
            features = (features[0].contiguous(memory_format=self._layout),)
            for stage, cache in zip(self._stages, self._summaries, strict=False):
                features, read = stage.body(features)
                cache.append(stage.head.pool.summary(read))
            logits = as_logits(self._stages[-1](features)[1].float()).cpu()
            targets = (logits / _TEMPERATURE).softmax(-1).nan_to_num(0)
            # A mirror may change the class, which only the network's answer would show.
            known = (batch.labels != NO_LABEL) & (self._uses_labels and not is_mirrored)
            targets[known] *= 1 - _LABEL_SHARE
            targets[known, batch.labels[known]] += _LABEL_SHARE
            self._targets.append(targets)

    def teach(self, head: Head, place: int, rows_shown: int) -> None:
        """Fit a grid head on what was cached for the model's exit `place`."""
        cache = self._summaries[place]
        count = min(len(cache), _ROWS_FOR_STATISTICS)
        sample = cache.take(index * len(cache) // count for index in range(count))
        spread, mean = torch.std_mean(sample.to(self._device, torch.float32), 0, correction=0)
        # A value that hardly varies here may vary on other images, and must not be magnified.
        scale = 1 / (spread + 0.1 * spread.mean() + 1e-6)
        pool: Any = head.pool
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(place)
            first = nn.Linear(len(mean), pool.hidden.out_channels, device="cpu")
            last = nn.Linear(first.out_features, self._targets.shape[0], device="cpu")
            layers = nn.Sequential(first, nn.ReLU(), nn.Dropout(_DROPOUT), last).to(self._device)
            steps = max(math.ceil(rows_shown / _BATCH), 10)
            optimizer = torch.optim.AdamW(layers.parameters(), weight_decay=_DECAY, fused=True)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, steps, pct_start=0.2)
            for _, rows in zip(range(steps), self._shuffled(), strict=False):
                inputs = cache.take(rows).to(self._device, torch.float32).sub_(mean).mul_(scale)
                targets = self._targets.take(rows).to(self._device, torch.float32)
                functional.cross_entropy(layers(inputs), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        with torch.no_grad():
            pool.take_weights(first.weight * scale, first.bias - first.weight @ (mean * scale))
            head.linear.load_state_dict({k: _TEMPERATURE * v for k, v in last.state_dict().items()})

    def _shuffled(self) -> Iterator[list[int]]:
        while True:
            for rows in torch.randperm(len(self), device="cpu").split(_BATCH):
                yield rows.tolist()

    def _shifted(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        down, across = (int(side * _LARGEST_SHIFT) for side in (height, width))
        padded = functional.pad(images, (across, across, down, down), mode="reflect")
        tops, lefts = (
            torch.randint(2 * most + 1, (len(images),), generator=self._random, device="cpu")
            for most in (down, across)
        )
        corners = zip(padded, tops.tolist(), lefts.tolist(), strict=True)
        return torch.stack([one[:, y : y + height, x : x + width] for one, y, x in corners])
