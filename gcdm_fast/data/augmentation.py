"""Random changes to training images, drawn from a generator that the caller seeds.

torchvision's transforms make one draw for a whole batch, and from the global generator, which
threads would share.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gcdm_fast.data.preprocessing import Box

Pixels = NDArray[np.uint8]

_LARGEST_SMALL_SIDE = 64
_LARGEST_STRETCH = 4 / 3
_CROP_ATTEMPTS = 10
_GREY = 128


def is_small(image_size: tuple[int, int]) -> bool:
    """Whether images of this size are treated like CIFAR's, rather than like ImageNet's."""
    return max(image_size) <= _LARGEST_SMALL_SIDE


@dataclass(frozen=True)
class Augmentation:
    """By default, none.

    Attributes:
        shift: The most pixels to move an image by along each axis, filling with black.
        min_crop_area: Below 1, the least share of the source that a random resized crop keeps.
        flip: Whether to mirror half of the images. Each is mirrored in every second epoch.
        erase: The share of images that get a grey patch, with half their height and width.
        unmirrored: The labels whose images are never mirrored.
    """

    shift: int = 0
    min_crop_area: float = 1.0
    flip: bool = False
    erase: float = 0.0
    unmirrored: tuple[int, ...] = ()

    def crop_box(self, width: int, height: int, random: np.random.Generator) -> Box | None:
        """Where to crop a source image, or None for where evaluation would."""
        if self.min_crop_area < 1:
            for _ in range(_CROP_ATTEMPTS):
                area = width * height * random.uniform(self.min_crop_area, 1)
                stretch = _LARGEST_STRETCH ** random.uniform(-1, 1)
                across, down = math.sqrt(area * stretch), math.sqrt(area / stretch)
                if across <= width and down <= height:
                    left, top = random.uniform(0, width - across), random.uniform(0, height - down)
                    return left, top, min(left + across, width), min(top + down, height)
        return None

    def apply(
        self, pixels: Pixels, mirrored: NDArray[np.bool_], random: np.random.Generator
    ) -> Pixels:
        """Augment each image of `[B, height, width, channels]` on its own. Overwrites `pixels`."""
        count, height, width, _ = pixels.shape
        if self.flip:
            pixels[mirrored] = pixels[mirrored, :, ::-1]
        if self.shift:
            margin = (self.shift, self.shift)
            padded = np.pad(pixels, ((0, 0), margin, margin, (0, 0)))
            windows = sliding_window_view(padded, pixels.shape[1:], axis=(1, 2, 3))
            top, left = random.integers(0, 2 * self.shift + 1, (2, count))
            pixels = windows[np.arange(count), top, left, 0]
        for image in np.flatnonzero(random.random(count) < self.erase):
            row, column = random.integers(0, [height - height // 2 + 1, width - width // 2 + 1])
            pixels[image, row : row + height // 2, column : column + width // 2] = _GREY
        return pixels
