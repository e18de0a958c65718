"""A user's own module that returns each exit's logits, behind the stage interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models.backbones import input_channels
from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.staged import Features, Head, ModelConfig, MultiExitModel, Stage

_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


@dataclass(frozen=True, kw_only=True)
class WrappedConfig(ModelConfig):
    """The first stage calls the module. A runtime then puts each call off to the exit it serves."""


class _Calling(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        first, *later = self.network(features[0])
        return tuple(later), first


class _Passing(nn.Module):
    def forward(self, features: Features) -> tuple[Features, Tensor]:
        return features[1:], features[0]


def as_multi_exit(model: nn.Module, image_size: int | Sequence[int]) -> MultiExitModel:
    """Wrap a copy of a module that returns a list of logits `[B, K]`, the earliest exit's first."""
    if isinstance(model, MultiExitModel):
        return model
    if not isinstance(model, nn.Module) or isinstance(model, _WRAPPERS):
        raise TypeError(f"model must be a MultiExitModel (unwrapped), got {type(model).__name__}")
    network, size = copy_module(model).eval(), fields.height_and_width(image_size)
    channels = input_channels(network)
    with torch.no_grad():
        probe = probe_images((channels, *size)).to(next(network.parameters()))
        exits: Any = network(probe)
    exits = [*exits] if isinstance(exits, Tensor) else exits
    shapes = {getattr(one, "shape", ()) for one in exits} if isinstance(exits, list | tuple) else ()
    if len(shapes) != 1 or len(exits[0].shape) != 2:
        raise TypeError(
            "model must be a MultiExitModel, or return a list of logits [batch, classes]; "
            "for an ordinary classifier, see `accelerate` and `attach_exits`"
        )
    if len(exits[0]) != len(probe):
        raise InputError("each exit's logits must have a row for each image")
    bodies = [_Calling(network), *(_Passing() for _ in exits[1:])]
    config = WrappedConfig(num_classes=exits[0].shape[1], image_size=size, in_channels=channels)
    stages = [Stage(body, Head(nn.Identity(), nn.Identity())) for body in bodies]
    return MultiExitModel(stages, config).eval()
