"""The part of a model that comes before its linear layers."""

from typing import Any

from torch import Tensor, nn

from gcdm_fast.models import Features, MultiExitModel


class Pooled(nn.Module):
    """Images to one vector `[B, width]` for each exit."""

    def __init__(self, model: MultiExitModel) -> None:
        super().__init__()
        self.stages: Any = model.stages

    def forward(self, images: Tensor) -> list[Tensor]:
        features: Features = (images,)
        pooled = []
        for stage in self.stages:
            features, exit_feature = stage.body(features)
            pooled.append(stage.head.pool(exit_feature))
        return pooled
