"""How an image becomes a model's input at evaluation time."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.data.depth import values_behind
from gcdm_fast.errors import InputError

Box = tuple[float, float, float, float]  # Left, top, right, bottom.

_FILTERS = {member.name.lower(): member for member in Image.Resampling}


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize, crop the centre, scale to [0, 1] and normalise.

    Attributes:
        image_size: (height, width) of the result. One integer stands for a square.
        mean, std: One value for each channel.
        crop_fraction: The crop's share of the resized image's side: 0.875 resizes to 256 for 224.
        interpolation: A Pillow filter's name, such as "bilinear" or "bicubic".
        resize: "cover" keeps the aspect ratio, and "squash" does not.
        value_range: The values that are black and white in files of more than 8 bits. With None,
            each such file has a range of its own.
    """

    image_size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    resize: str = "cover"
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        fields.assign(
            self,
            image_size=fields.height_and_width(self.image_size),
            mean=fields.numbers("mean", self.mean),
            std=fields.numbers("std", self.std),
        )
        fields.choice("interpolation", self.interpolation, _FILTERS)
        fields.choice("resize", self.resize, ("cover", "squash"))
        if len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise InputError(f"std must be {len(self.mean)} positive numbers, got {self.std}")
        if not isinstance(self.crop_fraction, int | float) or not 0 < self.crop_fraction <= 1:
            raise InputError(f"crop_fraction must be in (0, 1], got {self.crop_fraction!r}")
        if self.value_range is not None:
            fields.assign(self, value_range=fields.numbers("value_range", self.value_range))
            if len(self.value_range) != 2 or self.value_range[0] >= self.value_range[1]:
                raise InputError(f"value_range must be (black, white), got {self.value_range}")

    @property
    def channels(self) -> int:
        return len(self.mean)

    def __call__(self, image: Image.Image) -> Tensor:
        """Turn one image from `read_image` into float32 `[channels, height, width]`."""
        return self.normalize(torch.tensor(self.pixels(image)).permute(2, 0, 1))

    def pixels(self, image: Image.Image, box: Box | None = None) -> NDArray[np.uint8]:
        """Resize `box` of an image, or else its centre, to uint8 `[height, width, channels]`."""
        if self.channels not in (1, 3):
            raise InputError(f"image files give 1 or 3 channels, not the {self.channels} wanted")
        if self.value_range and (deep := values_behind(image)):
            image = deep.picture(self.value_range)
        mode = "L" if self.channels == 1 else "RGB"
        if image.mode != mode:
            image = image.convert(mode)
        height, width = self.image_size
        if box or image.size != (width, height) or self.crop_fraction != 1:
            box = box or self._crop_box(image.width, image.height)
            image = image.resize((width, height), _FILTERS[self.interpolation], box)
        return np.asarray(image).reshape(height, width, self.channels)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Turn uint8 `[..., channels, height, width]` into float32, in the same memory layout."""
        statistics = torch.tensor([self.mean, self.std], dtype=torch.float32, device="cpu").to(
            pixels.device, non_blocking=True
        )
        mean, std = statistics[..., None, None]
        return pixels.to(torch.float32, copy=True).div_(255).sub_(mean).div_(std)

    def _crop_box(self, source_width: int, source_height: int) -> Box:
        """Where torchvision's `Resize` then `CenterCrop` would cut, in the source's coordinates.

        Resizing only that part saves time, and keeps a long thin image from filling the memory.
        """
        height, width = self.image_size
        full_height, full_width = int(height / self.crop_fraction), int(width / self.crop_fraction)
        if self.resize == "cover":
            full_height, full_width = (
                max(full_height, full_width * source_height // source_width),
                max(full_width, full_height * source_width // source_height),
            )
        left, top = round((full_width - width) / 2), round((full_height - height) / 2)
        return (
            left * source_width / full_width,
            top * source_height / full_height,
            (left + width) * source_width / full_width,
            (top + height) * source_height / full_height,
        )


def known(preprocessing: Preprocessing | None) -> Preprocessing:
    if preprocessing is None:
        raise InputError("the model's preprocessing is unknown; set model.preprocessing first")
    return preprocessing
