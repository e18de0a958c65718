"""Runs any model's stages in PyTorch, and drops the samples that leave."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.inference.copies import inference_copy
from gcdm_fast.inference.runtimes.cuda_graphs import GraphedStages
from gcdm_fast.inference.runtimes.interface import AlwaysProfiled, Prediction, Profile, StageCall
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.copying import copy_module, has_forward_hook
from gcdm_fast.models.staged import Features
from gcdm_fast.ops.logits import checked_exits, stacked


class TorchRuntime(AlwaysProfiled):
    """A `Runtime` for images of any shape, on any device."""

    name = "torch"

    def __init__(self, model: MultiExitModel, dtype: torch.dtype) -> None:
        self.model = inference_copy(model).to(dtype)
        self._dtype = dtype
        self._stages: list[StageCall] = list(self.model.stages)
        # A replay would not call a hook.
        replays = next(model.parameters()).is_cuda and not any(
            map(has_forward_hook, model.modules())
        )
        self.graphs = GraphedStages(self._stages) if replays else None

    def logits(self, images: Tensor) -> Tensor:
        with plain_inference(images):
            logits: Tensor = self.model(images.to(self._dtype))
        return logits.float()

    def _first_features(self, images: Tensor) -> Features:
        return (images.detach().to(self._dtype),)

    def _run(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> tuple[Prediction, Profile]:
        profile = Profile([0] * len(self._stages))
        borrowed = self.graphs.borrow(images.device) if self.graphs else nullcontext(self._stages)
        with borrowed as stages:
            steps = self._steps(stages, images, thresholds, rule, profile)
            return deque(steps, maxlen=1)[0], profile

    def steps(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> Iterator[Prediction]:
        # Without graphs, whose memory could not be held for as long as the caller pauses.
        profile = Profile([0] * len(self._stages))
        return self._steps(self._stages, images, thresholds, rule, profile)

    def _steps(
        self,
        stages: Sequence[StageCall],
        images: Tensor,
        thresholds: Sequence[float],
        rule: ExitRule,
        profile: Profile,
    ) -> Iterator[Prediction]:
        result = Prediction.empty(images)
        running = torch.arange(len(images), device=images.device)
        features = self._first_features(images)
        fused = None
        for index, stage in enumerate(stages[: len(thresholds) + 1]):
            with plain_inference(images):
                features, logits = stage(features)
                profile.images_by_stage[index] += len(running)
                start = time.perf_counter()
                fused, decision = rule.step(index, fused, logits)
                for field, values in zip(result, decision, strict=False):
                    field.index_copy_(0, running, values.to(field.dtype))
                result.exit.index_fill_(0, running, index)
                if index < len(thresholds):
                    stays = (~rule.leaves(decision.confidence, thresholds[index])).nonzero()[:, 0]
                    if len(stays) < len(running):
                        running, fused = running[stays], fused[stays]
                        features = tuple(feature[stays] for feature in features)
                profile.decision_seconds += time.perf_counter() - start
            yield result
            if not len(running):
                return


class WholeModelRuntime(TorchRuntime):
    """Calls the model itself, and then picks each image's exit. It skips nothing."""

    name = "whole"

    def __init__(self, model: MultiExitModel, dtype: torch.dtype) -> None:
        self.model, self.graphs = copy_module(model).to(dtype), None
        self._stages = [partial(_pick_exit, index) for index in range(model.num_exits)]

    def logits(self, images: Tensor) -> Tensor:
        with plain_inference(images):
            logits = stacked(checked_exits(self.model(images)))
        expected = [self.model.num_exits, len(images), self.model.num_classes]
        if [*logits.shape] != expected:
            raise InputError(f"the model must give logits {expected}, but gave {[*logits.shape]}")
        return logits.float()

    def profile(self, images: Tensor, thresholds: Sequence[float], rule: ExitRule) -> Profile:
        seconds = super().profile(images, thresholds, rule).decision_seconds
        return Profile([len(images)] * len(self._stages), seconds)

    def _first_features(self, images: Tensor) -> Features:
        return (self.logits(images).transpose(0, 1),)


def _pick_exit(index: int, features: Features) -> tuple[Features, Tensor]:
    return features, features[0][:, index]


@contextmanager
def plain_inference(images: Tensor) -> Iterator[None]:
    """The caller's autocast would change the answers that the thresholds were set for."""
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        yield
