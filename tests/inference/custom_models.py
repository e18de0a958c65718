"""Models of one stage, made from any function."""

import torch
from torch import nn

from gcdm_fast.models import Head, ModelConfig, MultiExitModel, Stage


class Body(nn.Module):
    def __init__(self, function, convolutions):
        super().__init__()
        self.function, self.convolutions = function, nn.ModuleList(convolutions)

    def forward(self, features):
        return (), self.function(features[0], *self.convolutions)


def one_stage(function, *convolutions, shape=(3, 6, 5)):
    """`function(images, *convolutions)`, then a head that weighs every pixel on its own."""
    body = Body(function, convolutions)
    _, channels, *size = body((torch.zeros(1, *shape),))[1].shape
    head = Head(nn.Sequential(nn.Conv2d(channels, 20, size), nn.Flatten()), nn.Linear(20, 9))
    config = ModelConfig(num_classes=9, in_channels=shape[0], image_size=shape[1:])
    return MultiExitModel([Stage(body, head)], config).eval()


def conv(inputs=3, outputs=4):
    return nn.Conv2d(inputs, outputs, 3, padding=1)
