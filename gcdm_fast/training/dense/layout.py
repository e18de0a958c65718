"""How a batch lies in memory, and the kernels that go with that."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcdm_fast.data.augmentation import is_small
from gcdm_fast.training.dense import cpu, steps
from gcdm_fast.training.dense.features import Feature


class Layout(NamedTuple):
    """Features are `[groups, height, width, channels * lanes]`, with a sample in each lane.

    To pooling, resizing and concatenation, that is just a smaller batch with more channels.
    """

    samples: int
    lanes: int
    unit: Callable[[Feature, nn.Conv2d, nn.BatchNorm2d], tuple[Feature, steps.Backward]]

    @classmethod
    def suiting(cls, images: Tensor, parameter: Tensor) -> "Layout":
        samples, _, height, width = images.shape
        suits = images.is_cpu and parameter.is_cpu and parameter.dtype == torch.float32
        if suits and samples > 1 and (kernels := cpu.kernels_for(images.dtype)):
            filled = samples / (samples + -samples % kernels.lanes)
            # With fewer of the lanes filled, torch's kernels are the faster.
            if filled >= (0.25 if is_small((height, width)) else 0.75):
                return cls(samples, kernels.lanes, partial(cpu.unit, kernels, samples))
        return cls(samples, 1, steps.unit)

    def interleaved(self, batch: Tensor) -> Tensor:
        """From `[samples, channels, height, width]`, with zeros in the lanes that are left over."""
        if spare := -self.samples % self.lanes:
            batch = functional.pad(batch, (0, 0, 0, 0, 0, 0, 0, spare))
        return (
            torch.unflatten(batch, 0, (-1, self.lanes))
            .permute(0, 3, 4, 2, 1)
            .contiguous()
            .flatten(3)
        )

    def vectors(self, pooled: Tensor) -> Tensor:
        """A new `[samples, channels]`, from a feature of one pixel."""
        by_sample = pooled.reshape(len(pooled), -1, self.lanes).transpose(1, 2).flatten(0, 1)
        return by_sample[: self.samples].clone(memory_format=torch.contiguous_format)
