"""The modules that an attached model's stages are made of. Checkpoints depend on their names."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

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
