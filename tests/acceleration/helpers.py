"""A task with easy and hard images, and a network of a user's own that has learnt it."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

CLASSES, SIDE = 4, 16


def drawn(count, seed):
    """A bright square in the class's corner, at any contrast from none on."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=random)
    corners = functional.one_hot(labels, CLASSES).view(-1, 1, 2, 2).float()
    contrast = 1.5 * torch.rand(count, 1, 1, 1, generator=random)
    noise = torch.randn(count, 3, SIDE, SIDE, generator=random)
    return noise + contrast * functional.interpolate(corners, SIDE), labels


def batches(count, seed, labelled=True):
    images, labels = (part.split(50) for part in drawn(count, seed))
    return list(zip(images, labels, strict=True)) if labelled else list(images)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48)

    def forward(self, x):
        return (x + self.norm(self.conv(x))).relu()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 48, 3, 2, 1), nn.BatchNorm2d(48), nn.ReLU())
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.classifier = nn.Linear(48 * 4, CLASSES)

    def forward(self, images):
        feature = self.blocks(self.stem(images))
        return self.classifier(functional.adaptive_avg_pool2d(feature, 2).flatten(1))


@cache
def trained_network():
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        network = Network()
        optimizer = torch.optim.Adam(network.parameters(), 2e-3)
        for images, labels in batches(2000, seed=0):
            functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return network.eval()
