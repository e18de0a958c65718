"""The image size and preprocessing that a backbone's weights were trained with."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.models.backbones import timm_settings
from gcdm_fast.models.presets import IMAGENET_CROP_FRACTION, IMAGENET_MEAN, IMAGENET_STD
from gcdm_fast.models.torch_files import read_torch_file

# Of the first layer's weights. Fine-tuning keeps far more, and another training run far less.
_LEAST_LIKENESS = 0.9


def fixed_image_size(backbone: nn.Module) -> Any:
    """The size that a transformer is built for, or None."""
    return (
        getattr(backbone, "image_size", None)
        or getattr(getattr(backbone, "patch_embed", None), "img_size", None)
        or getattr(getattr(backbone, "config", None), "image_size", None)
    )


def pretrained_preprocessing(backbone: nn.Module, name: str | None) -> Preprocessing:
    """That of the weights, as far as their library tells, or else ImageNet's usual one.

    `name` is the backbone's for `create_backbone`, if it has one, with or without its weights'.
    """
    if name and name.startswith("torchvision/"):
        return _of_torchvision(backbone, *name.removeprefix("torchvision/").partition(".")[::2])
    if processor := _hugging_face_processor(backbone):
        return _of_hugging_face(processor)
    settings = timm_settings(backbone)
    return Preprocessing(
        image_size=settings.get("input_size", (3, 224, 224))[1:],
        mean=settings.get("mean", IMAGENET_MEAN),
        std=settings.get("std", IMAGENET_STD),
        crop_fraction=min(1.0, settings.get("crop_pct") or IMAGENET_CROP_FRACTION),
        interpolation=settings.get("interpolation", "bilinear"),
        resize="squash" if settings.get("crop_mode") == "squash" else "cover",
    )


def _of_torchvision(backbone: nn.Module, architecture: str, tag: str) -> Preprocessing:
    from torchvision.models import get_model_weights

    sets = get_model_weights(architecture)
    size = fixed_image_size(backbone)
    candidates = [w for w in (sets.DEFAULT, *sets) if size in (None, w.transforms().crop_size[0])]
    if tag:
        weights = sets[tag]
    else:
        others = [w for w in candidates if w is not candidates[0]]
        found = (w for w in others if _started_from(backbone, w.url))
        weights = next(found, candidates[0] if candidates else sets.DEFAULT)
    transforms = weights.transforms()
    return Preprocessing(
        image_size=transforms.crop_size[0],
        mean=transforms.mean,
        std=transforms.std,
        crop_fraction=_crop_fraction(transforms.crop_size[0], transforms.resize_size[0]),
        interpolation=transforms.interpolation.value,
    )


def _started_from(backbone: nn.Module, url: str) -> bool:
    """A torchvision network does not remember its weights, but their download is kept."""
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    key, ours = next((key, p) for key, p in backbone.named_parameters() if p.ndim == 4)
    if ours.is_meta or not file.is_file():
        return False
    theirs = read_torch_file(file).get(key)
    if theirs is None or theirs.shape != ours.shape:
        return False
    likeness = torch.cosine_similarity(ours.detach().to(theirs).flatten(), theirs.flatten(), 0)
    return bool(likeness > _LEAST_LIKENESS)


def _hugging_face_processor(backbone: nn.Module) -> Any:
    if not getattr(backbone, "name_or_path", None):
        return None
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(backbone.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):  # The weights came without one.
        return None


def _of_hugging_face(processor: Any) -> Preprocessing:
    from PIL import Image

    size, side = processor.size, processor.size.get("shortest_edge")
    resized = fields.height_and_width(side or (size.get("height"), size.get("width")))
    cropped, fraction, squashes = resized, 1.0, not side
    if getattr(processor, "do_center_crop", False):
        cropped = processor.crop_size.get("height"), processor.crop_size.get("width")
        fraction = _crop_fraction(cropped[0], resized[0])
    elif share := getattr(processor, "crop_pct", None):
        # ConvNeXt's processor, which ResNet shares, crops only below this size.
        fraction, squashes = (share, squashes) if resized[0] < 384 else (1.0, True)
    normalises = getattr(processor, "do_normalize", True)
    return Preprocessing(
        image_size=cropped,
        mean=processor.image_mean if normalises else (0, 0, 0),
        std=processor.image_std if normalises else (1, 1, 1),
        crop_fraction=fraction,
        interpolation=Image.Resampling(int(processor.resample)).name.lower(),
        resize="squash" if squashes else "cover",
    )


def _crop_fraction(cropped: int, resized: int) -> float:
    """Rounded so that it gives back `resized`."""
    fraction = min(1.0, cropped / resized)
    return math.nextafter(fraction, 0) if int(cropped / fraction) < resized else fraction
