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


def random_norm(channels):
    layer = nn.BatchNorm2d(channels).eval()
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.2, 3)
    return layer


def gated(x, squeeze):
    return x * squeeze(x.mean((2, 3), keepdim=True)).sigmoid()


def on_tokens(x, norm, linear):
    return x + 0.5 * linear(norm(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def attending(x, projection, attention):
    tokens = x.flatten(2).transpose(1, 2)
    tokens = torch.cat([projection.weight[:1, None].expand(len(x), 1, -1), tokens], 1)
    tokens = tokens + projection.weight[: tokens.shape[1]]
    tokens = tokens + attention(tokens, tokens, tokens, need_weights=False)[0]
    return tokens[:, 1:].transpose(1, 2).reshape(x.shape)


WIDTH = 36
ACTIVATIONS = nn.ReLU6, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.SiLU, nn.GELU
# What our kernels and the libraries both run: a function of a feature, or None, and its modules.
LAYERS = {
    **{kind.__name__: lambda kind=kind: (None, kind()) for kind in ACTIVATIONS},
    "tanh gelu": lambda: (None, nn.GELU("tanh")),
    "spelled-out silu": lambda: (lambda x: x * x.sigmoid(),),
    "depthwise": lambda: (None, nn.Conv2d(WIDTH, WIDTH, 5, 2, 2, groups=WIDTH), nn.Hardswish()),
    "grouped": lambda: (None, nn.Conv2d(WIDTH, 24, 3, padding="same", groups=6)),
    "norm first": lambda: (None, nn.ReLU(), random_norm(WIDTH), nn.ReLU()),
    "average": lambda: (None, nn.AvgPool2d(3, 2, 1)),
    "average inside": lambda: (None, nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)),
    "maximum rounding up": lambda: (None, nn.MaxPool2d(3, 2, ceil_mode=True)),
    "gate": lambda: (gated, nn.Conv2d(WIDTH, WIDTH, 1)),
    "tokens": lambda: (on_tokens, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)),
    "attention": lambda: (
        attending,
        nn.Linear(WIDTH, 31),
        nn.MultiheadAttention(WIDTH, 3, batch_first=True),
    ),
}


def with_layer(name, layers=LAYERS):
    torch.manual_seed(0)
    function, *modules = layers[name]()
    if function is None:
        function, modules = (lambda x, all_: all_(x)), [nn.Sequential(*modules)]
    return one_stage(
        lambda x, first, *rest: function(4 * first(x), *rest), conv(3, WIDTH), *modules
    )
