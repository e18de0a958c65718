"""What the engine asks of whatever runs a model's stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.models.staged import Features

StageCall = Callable[[Features], tuple[Features, Tensor]]

# How far from the model's own a faster way's results may be. Float32 may round to TF32.
GPU_TOLERANCES = {torch.float32: 2e-2, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class Prediction(NamedTuple):
    """For each image `[B]`: the fused answer at the exit where it left, counted from 0."""

    label: Tensor
    confidence: Tensor
    uncertainty: Tensor
    exit: Tensor

    @classmethod
    def empty(cls, images: Tensor) -> "Prediction":
        label = images.new_empty(len(images), dtype=torch.int64)
        confidence = torch.empty_like(label, dtype=torch.float32)
        return cls(label, confidence, torch.empty_like(confidence), torch.empty_like(label))


@dataclass
class Profile:
    """What a call did. In torch on a GPU, a decision's time includes the wait for its stage."""

    images_by_stage: list[int]
    decision_seconds: float = 0.0


class Runtime(Protocol):
    """Images are checked, not empty, and on the model's device.

    There is one threshold for each exit that a sample may pass; it stops at the one after them.
    """

    name: str

    def logits(self, images: Tensor) -> Tensor:
        """`[C, B, K]` in float32, with no sample leaving."""

    def run(self, images: Tensor, thresholds: Sequence[float], rule: ExitRule) -> Prediction: ...

    def profile(self, images: Tensor, thresholds: Sequence[float], rule: ExitRule) -> Profile: ...

    def steps(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> Iterator[Prediction]:
        """The answers after each stage, until no sample is left. Each overwrites the last."""


class AlwaysProfiled(ABC):
    """For a runtime to which the profile costs nothing."""

    @abstractmethod
    def _run(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> tuple[Prediction, Profile]: ...

    def run(self, images: Tensor, thresholds: Sequence[float], rule: ExitRule) -> Prediction:
        return self._run(images, thresholds, rule)[0]

    def profile(self, images: Tensor, thresholds: Sequence[float], rule: ExitRule) -> Profile:
        return self._run(images, thresholds, rule)[1]
