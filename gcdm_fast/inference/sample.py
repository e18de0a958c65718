"""A few of a loader's images, kept in memory."""

import copy
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from gcdm_fast.inference.loaders import Loader, images_and_labels


def sample_of(loader: Loader, size: int) -> tuple[list[Tensor], Loader]:
    """Batches of about `size` images in all, and a loader that still gives every image.

    They are spread evenly, since folders are read class by class. An iterator can be read only
    once, so of that they are the first.
    """
    if not size:
        return [], loader
    kept: list[Tensor] = []
    read, step, count = [], 1, 0
    for images, labels in map(images_and_labels, loader):
        # Copied, because a loader may fill the same tensor again.
        kept += [images[i].clone() for i in range(-count % step, len(images), step)]
        count += len(images)
        while len(kept) >= 2 * size:
            kept, step = kept[::2], 2 * step
        if isinstance(loader, Iterator):
            read.append((images.clone(), copy.deepcopy(labels)))
            if count >= size:
                break
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for image in kept:
        by_shape.setdefault(image.shape, []).append(image)
    return [*map(torch.stack, by_shape.values())], chain(read, loader)
