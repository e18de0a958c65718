"""Keeping small images in memory as uint8, so that each is decoded once."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gcdm_fast.data.augmentation import is_small
from gcdm_fast.data.loader import ImageLoader

MAX_CACHE_BYTES = 2**31


class CachedLoader(ImageLoader):
    """The batches of another loader, from `pixels`: uint8 `[N, height, width, channels]`."""

    def __init__(self, loader: ImageLoader) -> None:
        vars(self).update(vars(loader))
        self.pixels = torch.empty(_shape(loader), dtype=torch.uint8, device="cpu")
        places = self.pixels.split(self.batch_size)
        for place, (pixels, _) in zip(places, loader.raw_batches(), strict=False):
            place.copy_(pixels.permute(0, 2, 3, 1))

    def raw_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        pixels = self.pixels.permute(0, 3, 1, 2).split(self.batch_size)
        labels = torch.tensor(self.dataset.labels, device="cpu")
        return zip(pixels, labels.split(self.batch_size), strict=True)


def cached_if_small(loader: ImageLoader) -> ImageLoader:
    fits = (
        is_small(loader.preprocessing.image_size) and math.prod(_shape(loader)) <= MAX_CACHE_BYTES
    )
    return CachedLoader(loader) if fits else loader


def _shape(loader: ImageLoader) -> tuple[int, ...]:
    return len(loader.dataset), *loader.preprocessing.image_size, loader.preprocessing.channels
