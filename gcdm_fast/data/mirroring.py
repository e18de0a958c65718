"""Measuring which classes look the same in a mirror, and so may be trained on mirrored.

If a classifier can tell a class's images from their mirror images, the class has a direction, as
arrows and letters have. Its mirror images then belong to no class, or to another one.
"""

import math
from collections import defaultdict

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from gcdm_fast.data.labelled import LabelledImages
from gcdm_fast.data.loader import default_workers, read_ahead

FEWEST_IMAGES = 16
_MOST_PER_CLASS, _LEAST_SAMPLED_PER_CLASS, _SAMPLED = 100, 24, 5000
_SIDE = 32
# The box filter breaks ties to one side, which would give every image a direction.
_FILTER = Image.Resampling.BILINEAR
# Photographs have a slight direction too, from light and from writing.
_HARMLESS_ACCURACY = 0.7
_STANDARD_ERRORS = 2.5
# With more of the classes directed, the others have more likely been missed than found safe.
_MOST_DIRECTED = 0.1


def mirror_safe_labels(images: LabelledImages) -> set[int]:
    """A class with fewer than `FEWEST_IMAGES` cannot be measured, and is not among them."""
    members = defaultdict(list)
    for index, label in enumerate(images.labels):
        members[label].append(index)
    count = min(max(_SAMPLED // len(members), _LEAST_SAMPLED_PER_CLASS), _MOST_PER_CLASS)
    random = np.random.default_rng(0)
    samples = {
        label: random.permutation(indices)[:count].tolist()
        for label, indices in members.items()
        if len(indices) >= FEWEST_IMAGES
    }

    def thumbnails(indices: list[int]) -> Tensor:
        small = [images.read(i).resize((_SIDE, _SIDE), _FILTER) for i in indices]
        pixels = np.stack([np.asarray(image.convert("RGB")) for image in small])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).float()

    batches = read_ahead(thumbnails, samples.values(), default_workers())
    safe = {label for label, batch in zip(samples, batches, strict=True) if not _is_directed(batch)}
    return safe if len(safe) >= (1 - _MOST_DIRECTED) * len(samples) else set()


def _is_directed(pixels: Tensor) -> bool:
    pixels = pixels - pixels.mean((2, 3), keepdim=True)
    pixels = pixels / (pixels.std((1, 2, 3), keepdim=True) + 1)
    views = zip(_features(pixels), _features(pixels.flip(3)), strict=True)
    chance = 0.5 + _STANDARD_ERRORS * 0.5 / math.sqrt(len(pixels))
    return max(_told_apart(*pair) for pair in views) > max(chance, _HARMLESS_ACCURACY)


def _features(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Of a random network: which shapes there are anywhere, and what lies where."""
    generator = torch.Generator().manual_seed(0)
    for channels, side in ((24, 5), (48, 3), (128, 3)):
        shape = channels, pixels.shape[1], side, side
        weight = torch.randn(shape, generator=generator, dtype=pixels.dtype, device="cpu")
        weight -= weight.mean((1, 2, 3), keepdim=True)
        maps = functional.conv2d(pixels, weight, padding=side // 2).relu_()
        pixels = functional.avg_pool2d(maps, 2)
    return maps.square().mean((2, 3)).sqrt(), pixels.flatten(1)


def _told_apart(originals: Tensor, mirrored: Tensor) -> float:
    """The share of pairs that ridge regression, fitted to the other pairs, puts in order."""
    differences = (originals - mirrored).double()
    # A symmetric image differs from its mirror image by rounding alone.
    differences[differences.norm(dim=1) < 1e-4 * originals.norm(dim=1)] = 0
    differences = functional.normalize(differences)
    products = differences @ differences.T
    products.diagonal().add_(1)
    inverse = products.inverse()
    left_out = 1 - inverse.sum(1) / inverse.diagonal()
    return float((left_out > 1e-9).double().mean())
