"""What MSDNet and RANet share: their configuration, units, stem and head."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.models.staged import MAX_CHANNELS, Head, ModelConfig

MAX_SCALES = 8
MAX_BLOCKS = 64
MAX_LAYERS_PER_BLOCK = 64
MAX_WIDTH_FACTOR = 64


@dataclass(frozen=True, kw_only=True)
class MultiScaleConfig(ModelConfig):
    """A densely connected network that works at several resolutions.

    Attributes:
        layers_per_block: The depth of each block.
        channels: The stem's width at a scale whose factor is 1.
        growth: The channels that a layer adds at a scale whose factor is 1.
        width_factors: For each scale, the multiplier of its width, growth and bottleneck.
        stem: "cifar" keeps the image's resolution; "imagenet" divides it by four.
        head_channels: The width of the heads, or None for that of each head's input.
    """

    layers_per_block: tuple[int, ...]
    channels: int
    growth: int
    width_factors: tuple[int, ...]
    stem: str
    head_channels: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        fields.assign(
            self,
            layers_per_block=fields.integers(
                "layers_per_block", self.layers_per_block, MAX_LAYERS_PER_BLOCK, MAX_BLOCKS
            ),
            channels=fields.integer("channels", self.channels, MAX_CHANNELS),
            growth=fields.integer("growth", self.growth, MAX_CHANNELS),
            width_factors=fields.integers(
                "width_factors", self.width_factors, MAX_WIDTH_FACTOR, MAX_SCALES
            ),
        )
        fields.choice("stem", self.stem, ("cifar", "imagenet"))
        if self.head_channels is not None:
            width = fields.integer("head_channels", self.head_channels, MAX_CHANNELS)
            fields.assign(self, head_channels=width)

    def _require_growth(self, least: int) -> None:
        """Layers past the first scale split their growth, and each part needs a channel."""
        if any(self.growth * factor < least for factor in self.width_factors[1:]):
            raise InputError(
                f"growth times each width factor but the first must be at least {least}; "
                f"got growth={self.growth}, width_factors={self.width_factors}"
            )


def unit(
    inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False
) -> nn.Sequential:
    """Convolution, BatchNorm and ReLU."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=bias)
    if not conv.weight.is_meta:
        nn.init.normal_(conv.weight, std=math.sqrt(2 / (kernel * kernel * outputs)))
    return nn.Sequential(
        OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))
    )


def bottleneck(inputs: int, outputs: int, factor: int, stride: int = 1) -> nn.Sequential:
    inner = min(inputs, factor * outputs)
    return nn.Sequential(
        OrderedDict(reduce=unit(inputs, inner, 1), spatial=unit(inner, outputs, 3, stride))
    )


def make_head(config: MultiScaleConfig, inputs: int) -> Head:
    width = config.head_channels or inputs
    pool = nn.Sequential(
        OrderedDict(
            first=unit(inputs, width, 3, stride=2),
            second=unit(width, width, 3, stride=2),
            average=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
        )
    )
    linear = nn.Linear(width, config.num_classes)
    nn.init.zeros_(linear.bias)
    return Head(pool, linear)


class Stem(nn.Module):
    """Makes the base features, finest first, each from the one before.

    `factors` has one entry for each feature, and `strides` one for each step between two.
    """

    def __init__(
        self, config: MultiScaleConfig, factors: Sequence[int], strides: Sequence[int]
    ) -> None:
        super().__init__()
        widths = [config.channels * factor for factor in factors]
        if config.stem == "cifar":
            first = unit(config.in_channels, widths[0], 3)
        else:
            first = unit(config.in_channels, widths[0], 7, stride=2, bias=True)
            first.add_module("pool", nn.MaxPool2d(3, stride=2, padding=1))
        later = [unit(widths[i], widths[i + 1], 3, stride) for i, stride in enumerate(strides)]
        self.scales = nn.ModuleList([first, *later])

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images]
        for scale in self.scales:
            features.append(scale(features[-1]))
        return features[1:]
