"""The modules that an attached model's stages are made of. Checkpoints depend on their names."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcdm_fast.graph.recognition import pair
from gcdm_fast.graph.taps import Pair
from gcdm_fast.models.staged import Features, Head


class Average(nn.Module):
    """The mean over positions or tokens."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, feature: Tensor) -> Tensor:
        return feature.mean(self.axes) if self.axes else feature


class Part(nn.Module):
    """A piece of the backbone. If frozen, it has no gradients and stays in eval mode."""

    def __init__(self, backbone: nn.Module, frozen: bool) -> None:
        super().__init__()
        self.backbone = backbone.requires_grad_(False) if frozen else backbone
        self.frozen = frozen

    def train(self, mode: bool = True) -> "Part":
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def forward(self, feature: Any) -> Any:
        return self.backbone(feature)


class Body(Part):
    """A stage's body. Its features are the one tensor that crosses the cut."""

    features_read = 1

    def __init__(self, backbone: nn.Module, frozen: bool, is_last: bool) -> None:
        super().__init__(backbone, frozen)
        self.is_last = is_last

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        feature = self.backbone(features[0])
        return () if self.is_last else (feature,), feature


def new_head(
    shape: Sequence[int], channel_axis: int, classes: int, rest: Part | None = None
) -> Head:
    """For a feature of this shape, which `rest` makes first, if it is given."""
    width = shape[channel_axis]
    layers: dict[str, nn.Module] = {"rest": rest} if rest else {}
    layers["average"] = Average(tuple(i for i in range(1, len(shape)) if i != channel_axis))
    # Inner features come at any scale; normalised, they all suit one learning rate.
    layers["norm"] = nn.LayerNorm(width)
    return Head(nn.Sequential(OrderedDict(layers)), nn.Linear(width, classes))


class GridPool(nn.Module):
    """Averages a feature to a coarse grid, and weighs every cell in one hidden layer.

    Early layers know where things are, which a global average throws away. A transformer's patches
    are put back in their places, and its class token is read beside them.
    """

    def __init__(
        self, shape: Sequence[int], channel_axis: int, image_size: Pair, grid: int, hidden: int
    ) -> None:
        super().__init__()
        self.channel_axis, channels = channel_axis, shape[channel_axis]
        self.size, self.leading_tokens = _positions(shape, channel_axis, image_size)
        cells = [min(grid, side) for side in self.size]
        stride = [side // count for side, count in zip(self.size, cells, strict=True)]
        kernel = [n - (count - 1) * s for n, count, s in zip(self.size, cells, stride, strict=True)]
        self.average = (
            nn.AvgPool2d(pair(kernel), pair(stride)) if max(kernel) > 1 else nn.Identity()
        )
        self.hidden = nn.Conv2d(channels, hidden, pair(cells))
        self.token = nn.Linear(channels, hidden, bias=False) if self.leading_tokens else None

    def forward(self, feature: Tensor) -> Tensor:
        total: Tensor = self.hidden(self._cells(feature)).flatten(1)
        if self.token is not None:
            total = total + self.token(feature[:, 0])
        return total.relu()

    def summary(self, feature: Tensor) -> Tensor:
        """All that it reads of the feature, `[B, width]`. No weight has a part in that."""
        parts = [self._cells(feature).flatten(1), *([feature[:, 0]] if self.token else [])]
        return torch.cat(parts, 1)

    def from_summary(self, summary: Tensor) -> Tensor:
        weights = [self.hidden.weight.flatten(1), *([self.token.weight] if self.token else [])]
        return functional.linear(summary, torch.cat(weights, 1), self.hidden.bias).relu()

    @torch.no_grad()
    def take_weights(self, weight: Tensor, bias: Tensor) -> None:
        """Those of a linear layer on the `summary`."""
        width = self.hidden.weight[0].numel()
        self.hidden.weight.copy_(weight[:, :width].view_as(self.hidden.weight))
        self.hidden.get_parameter("bias").copy_(bias)
        if self.token is not None:
            self.token.weight.copy_(weight[:, width:])

    def _cells(self, feature: Tensor) -> Tensor:
        if self.channel_axis == 2:
            patches = feature[:, self.leading_tokens :].transpose(1, 2)
            feature = patches.reshape(-1, self.hidden.in_channels, *self.size)
        elif self.channel_axis == 3:
            feature = feature.permute(0, 3, 1, 2)
        cells: Tensor = self.average(feature)
        return cells


def grid_head(
    shape: Sequence[int], channel_axis: int, image_size: Pair, grid: int, hidden: int, classes: int
) -> Head:
    return Head(GridPool(shape, channel_axis, image_size, grid, hidden), nn.Linear(hidden, classes))


def _positions(shape: Sequence[int], channel_axis: int, image_size: Pair) -> tuple[Pair, int]:
    """The height and width of a feature, and how many tokens come before its patches."""
    if len(shape) == 4:
        height, width = shape[2:] if channel_axis == 1 else shape[1:3]
        return (height, width), 0
    tokens, ratio = shape[1], image_size[0] / image_size[1]
    rows = max(min(int(math.sqrt(tokens * ratio) + 1e-6), tokens), 1)
    columns = tokens // rows
    return (rows, columns), tokens - rows * columns
