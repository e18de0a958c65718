"""MSDNet (Huang et al., ICLR 2018): every layer works on all the scales that are still alive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from gcdm_fast.models.multiscale import MultiScaleConfig, Stem, bottleneck, make_head, unit
from gcdm_fast.models.staged import Features, Stage


@dataclass(frozen=True, kw_only=True)
class MSDNetConfig(MultiScaleConfig):
    """One exit follows each block. `width_factors` are listed finest first."""

    family: ClassVar[str] = "msdnet"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_growth(2)

    def build_stages(self) -> list[Stage]:
        factors = self.width_factors  # Of the live scales.
        layers_per_scale = math.ceil(sum(self.layers_per_block) / len(factors))
        width, depth = self.channels, 0
        stages: list[Stage] = []
        for block_depth in self.layers_per_block:
            stem = None if stages else Stem(self, factors, [2] * (len(factors) - 1))
            scales_read = len(factors)
            layers: list[nn.Module] = []
            for _ in range(block_depth):
                drops_finest = depth > 0 and depth % layers_per_scale == 0
                layers.append(Layer(width, self.growth, factors, drops_finest))
                width, depth = width + self.growth, depth + 1
                if drops_finest:
                    factors = factors[1:]
                    layers.append(Transition(width, factors))
                    width //= 2
            is_last = len(stages) == len(self.layers_per_block) - 1
            body = Block(stem, layers, scales_read, is_last)
            stages.append(Stage(body, make_head(self, width * factors[-1])))
        return stages


class Growth(nn.Module):
    """Appends new channels to one scale, half of them from the next finer scale if there is one."""

    def __init__(self, width: int, growth: int, factor: int, finer_factor: int | None) -> None:
        super().__init__()
        added = growth * factor
        self.from_finer = None
        if finer_factor is not None:
            self.from_finer = bottleneck(width * finer_factor, added // 2, finer_factor, stride=2)
            added -= added // 2
        self.from_same = bottleneck(width * factor, added, factor)

    def forward(self, same: Tensor, finer: Tensor | None) -> Tensor:
        from_finer = [] if self.from_finer is None else [self.from_finer(finer)]
        return torch.cat([same, *from_finer, self.from_same(same)], dim=1)


class Layer(nn.Module):
    """Grows every scale, or every scale but the finest, which then ends here."""

    def __init__(self, width: int, growth: int, factors: Sequence[int], drops_finest: bool) -> None:
        super().__init__()
        self.first_written = int(drops_finest)
        self.scales = nn.ModuleList(
            Growth(width, growth, factors[i], factors[i - 1] if i else None)
            for i in range(self.first_written, len(factors))
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [
            grow(features[i], features[i - 1] if i else None)
            for i, grow in enumerate(self.scales, self.first_written)
        ]


class Transition(nn.Module):
    """Halves the width of every scale."""

    def __init__(self, width: int, factors: Sequence[int]) -> None:
        super().__init__()
        self.scales = nn.ModuleList(unit(width * f, width // 2 * f, 1) for f in factors)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [halve(feature) for halve, feature in zip(self.scales, features, strict=True)]


class Block(nn.Module):
    """A stage's body. Its features are the live scales, finest first."""

    def __init__(
        self, stem: Stem | None, layers: Sequence[nn.Module], scales_read: int, is_last: bool
    ) -> None:
        super().__init__()
        self.stem = stem
        self.layers = nn.Sequential(*layers)
        self.features_read = scales_read if stem is None else 1
        self.is_last = is_last

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        if self.stem is None:
            # By index, because torch.fx cannot iterate over an input.
            scales = [features[i] for i in range(self.features_read)]
        else:
            scales = self.stem(features[0])
        scales = self.layers(scales)
        return () if self.is_last else tuple(scales), scales[-1]
