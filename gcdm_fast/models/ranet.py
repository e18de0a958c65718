"""RANet (Yang et al., CVPR 2020): sub-networks of rising resolution, each helped by the last.

Sub-network s has 2s blocks, and an exit after each of the last two. Its other blocks read the
*lateral* features of the same-numbered block of sub-network s - 1: that block's input and each
layer's output. A layer only appends channels, so all of these are slices of the block's final
feature, and only that is passed on; a block that downsamples passes on the one before it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.models.multiscale import (
    MAX_SCALES,
    MultiScaleConfig,
    Stem,
    bottleneck,
    make_head,
    unit,
)
from gcdm_fast.models.staged import Features, Stage


@dataclass(frozen=True, kw_only=True)
class RANetConfig(MultiScaleConfig):
    """`width_factors` and `scales` have one entry for each sub-network, coarsest first.

    Attributes:
        scales: The resolution that each sub-network starts at: 1 is the coarsest, and each step
            up doubles it.
    """

    family: ClassVar[str] = "ranet"

    scales: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        fields.assign(self, scales=fields.integers("scales", self.scales, MAX_SCALES, MAX_SCALES))
        if self.scales[0] != 1 or any(b - a not in (0, 1) for a, b in pairwise(self.scales)):
            raise InputError(f"scales must start at 1 and rise by 0 or 1, got {self.scales}")
        count = len(self.scales)
        if len(self.width_factors) != count or len(self.layers_per_block) != 2 * count:
            raise InputError(
                f"{count} scales need {count} width_factors and {2 * count} layers_per_block, "
                f"got {len(self.width_factors)} and {len(self.layers_per_block)}"
            )
        self._require_growth(4)

    def build_stages(self) -> list[Stage]:
        strides = [1 if a == b else 2 for a, b in pairwise(self.scales[::-1])]
        stem = Stem(self, self.width_factors[::-1], strides)
        stages: list[Stage] = []
        blocks: list[Block] = []
        carried = 0
        for index in range(len(self.scales)):
            blocks = self._subnetwork(index, blocks)
            bases_left = len(self.scales) - 1 - index
            for part in (blocks[:-1], blocks[-1:]):
                ends = part[-1] is blocks[-1]
                body = Body(None if stages else stem, part, carried, bases_left, ends)
                carried = body.carried_out
                stages.append(Stage(body, make_head(self, part[-1].output.width)))
        return stages

    def _subnetwork(self, index: int, coarser: Sequence["Block"]) -> list["Block"]:
        count, scale, factor = 2 * (index + 1), self.scales[index], self.width_factors[index]
        downsampling = range(count - 2, 0, -2)[: scale - 1]
        halving = {count * step // scale for step in range(1, scale)}
        shape = Shape(self.channels * factor, scale)
        blocks = []
        for number, depth in enumerate(self.layers_per_block[:count], 1):
            block = Block(
                shape,
                depth,
                self.growth * factor,
                factor,
                coarser[number - 1].offered if number <= len(coarser) else None,
                downsamples=number in downsampling,
                halves=number in halving,
            )
            blocks.append(block)
            shape = block.output
        return blocks


class Shape(NamedTuple):
    """A feature's channels and resolution. Features of one scale have the same size."""

    width: int
    scale: int


class Laterals(NamedTuple):
    """What a block offers to the next sub-network."""

    shapes: list[Shape]  # Of its input and of each layer's output.
    factor: int
    tensors: int  # How many tensors carry them.


def _resize(feature: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(feature, like.shape[2:], mode="bilinear", align_corners=True)


class Layer(nn.Module):
    """Appends `growth` channels, a quarter of them from a lateral feature if there is one."""

    def __init__(
        self, shape: Shape, growth: int, factor: int, stride: int, lateral: tuple[Shape, int] | None
    ) -> None:
        super().__init__()
        self.output = Shape(shape.width + growth, shape.scale - (stride - 1))
        self.downsamples = stride > 1
        self.from_lateral = None
        if lateral is not None:
            self.lateral, lateral_factor = lateral
            self.from_lateral = bottleneck(self.lateral.width, growth // 4, lateral_factor)
            growth -= growth // 4
        self.from_same = bottleneck(shape.width, growth, factor, stride)

    def forward(self, feature: Tensor, laterals: Sequence[Tensor]) -> Tensor:
        new = self.from_same(feature)
        parts = [_resize(feature, new) if self.downsamples else feature]
        if self.from_lateral is not None:
            part = self.from_lateral(laterals[0][:, : self.lateral.width])
            parts.append(part if self.lateral.scale == self.output.scale else _resize(part, new))
        return torch.cat([*parts, new], dim=1)


class Block(nn.Module):
    """Dense layers; a fusion block if it is given `laterals` to read."""

    def __init__(
        self,
        shape: Shape,
        depth: int,
        growth: int,
        factor: int,
        laterals: Laterals | None,
        *,
        downsamples: bool,
        halves: bool,
    ) -> None:
        super().__init__()
        self.tensors_read = laterals.tensors if laterals else 0
        self.layers = nn.ModuleList()
        shapes = [shape]
        for i in range(depth):
            stride = 2 if downsamples and i == depth - 1 else 1
            lateral = (laterals.shapes[i], laterals.factor) if laterals else None
            layer = Layer(shapes[-1], growth, factor, stride, lateral)
            self.layers.append(layer)
            shapes.append(layer.output)
        self.offered = Laterals(shapes, factor, tensors=2 if downsamples else 1)
        width, scale = shapes[-1]
        self.from_lateral = None
        if laterals:
            self.from_lateral = unit(laterals.shapes[-1].width, width // 4, 1)
            self.resizes_lateral = laterals.shapes[-1].scale != scale
            width += width // 4
        self.transition = unit(width, width // 2, 1) if halves else nn.Identity()
        self.output = Shape(width // 2 if halves else width, scale)

    def forward(self, feature: Tensor, laterals: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the tensors that carry this block's lateral features."""
        for layer in self.layers:
            before, feature = feature, layer(feature, laterals)
        offered = [before, feature][-self.offered.tensors :]
        if self.from_lateral is not None:
            part = self.from_lateral(laterals[-1])
            part = _resize(part, feature) if self.resizes_lateral else part
            feature = torch.cat([feature, part], dim=1)
        return self.transition(feature), offered


class Body(nn.Module):
    """A stage's body: a sub-network's last block (`ends_subnetwork`), or all of its others.

    Its features are, in order: the input of the next block; the base features of the `bases_left`
    later sub-networks, coarsest first; and the `carried` tensors of lateral features.
    """

    def __init__(
        self,
        stem: Stem | None,
        blocks: Sequence[Block],
        carried: int,
        bases_left: int,
        ends_subnetwork: bool,
    ) -> None:
        super().__init__()
        self.stem = stem
        self.blocks = nn.ModuleList(blocks)
        self.laterals_read = [block.tensors_read for block in blocks]
        self.features_read = 1 + bases_left + carried if stem is None else 1
        self.bases_left = bases_left
        self.ends_subnetwork = ends_subnetwork
        offered = sum(block.offered.tensors for block in blocks) if bases_left else 0
        self.carried_out = carried - sum(self.laterals_read) + offered

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        if self.stem is None:
            # By index, because torch.fx cannot iterate over an input.
            inputs = [features[i] for i in range(self.features_read)]
        else:
            inputs = self.stem(features[0])[::-1]
        feature, *bases = inputs[: 1 + self.bases_left]
        laterals = inputs[1 + self.bases_left :]
        for block, read in zip(self.blocks, self.laterals_read, strict=True):
            feature, offered = block(feature, laterals[:read])
            laterals = laterals[read:] + (offered if bases else [])
        running = () if self.ends_subnetwork else (feature,)
        return (*running, *bases, *laterals), feature
