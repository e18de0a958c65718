"""Stages made from one captured batch must be the network, for any batch, size, mode and device."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import gcdm_fast as gf
from gcdm_fast.graph.cuts import Split

SHAPE = 3, 8, 8


class Block(nn.Conv2d):
    """It answers in a tuple, as many of Hugging Face's do."""

    def forward(self, x, mask=None):
        return (super().forward(x), None)


class Network(nn.Module):
    def __init__(self, tail):
        super().__init__()
        self.tail, self.block, self.skip = tail, Block(3, 4, 1), nn.Dropout(0.5)
        self.token, self.linear = nn.Parameter(torch.randn(1, 4)), nn.Linear(4, 5)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, images):
        return {"logits": self.linear(self.tail(self, self.block(images, mask=None)[0]))}


TAILS = {
    "batch": lambda n, x: x.view(x.shape[0], 4, -1).mean(2) + n.token.expand(x.size(0), -1),
    "len": lambda n, x: x.reshape(len(x), 4, -1).amax(2),
    "sizes": lambda n, x: functional.avg_pool2d(x, x.shape[2:]).flatten(1) / x.shape[3] ** 0.5,
    "dtype": lambda n, x: x.mean((2, 3)) + torch.ones(4, dtype=x.dtype, device=x.device),
    "buffers": lambda n, x: x.mean((2, 3)).T.T ** 2 - n.shift,
    "dropout": lambda n, x: n.skip(y := x.mean((2, 3))) + y,
    "dropout function": lambda n, x: functional.dropout(y := x.mean((2, 3)), 0.5, n.training) + y,
    "in place": lambda n, x: x.relu_().mean((2, 3)).add_(1),
}


def whole(network):
    split = Split(network.eval(), ["block"], SHAPE)
    return nn.Sequential(split.part(0, split.cuts[0]), split.part(split.cuts[0], split.end))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", TAILS)
def test_the_parts_are_the_network(name, training):
    network = Network(TAILS[name])
    parts, images = whole(network), torch.randn(3, 3, 6, 10, dtype=torch.float64)
    results = []
    for module in (parts, network):
        torch.manual_seed(0)
        results.append(module.double().train(training)(images.clone()))
    torch.testing.assert_close(results[0], results[1]["logits"])


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (lambda n, x: x.mean((2, 3)) * (2 if x.shape[0] > 8 else 1), "branches on the batch size"),
        (lambda n, x: x.mean((2, 3)) * (2 if x.sum() > 0 else 1), "reads a tensor's values"),
        (lambda n, x: x.sum((2, 3)) * (1.0 / x.shape[2]) / x.shape[3], "another answer"),
        (lambda n, x: x.sum((2, 3)) * (1.0 / x.shape[2]), "another answer"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(tail, cause):
    with pytest.raises(gf.InputError, match=cause):
        whole(Network(tail))


def test_a_branch_on_the_image_size_is_never_taken_wrongly():
    network = Network(lambda n, x: x.mean((2, 3)) if x.shape[2] < 12 else x.amax((2, 3)))
    parts, images = whole(network), torch.randn(2, 3, 10, 10)
    torch.testing.assert_close(parts(images), network(images)["logits"])
    with pytest.raises(AssertionError, match="another branch for images of this size"):
        parts(torch.randn(2, 3, 12, 12))
