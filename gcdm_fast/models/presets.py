"""The published architectures, and models made from them."""

import difflib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.models.msdnet import MSDNetConfig
from gcdm_fast.models.multiscale import MultiScaleConfig
from gcdm_fast.models.ranet import RANetConfig
from gcdm_fast.models.staged import MultiExitModel

_CIFAR = {"num_classes": 100, "image_size": 32, "stem": "cifar", "head_channels": 128}
_IMAGENET = {"num_classes": 1000, "image_size": 224, "stem": "imagenet", "head_channels": None}
_MSDNET_CIFAR = _CIFAR | {"channels": 16, "growth": 6, "width_factors": (1, 2, 4)}
_MSDNET_IMAGENET = _IMAGENET | {"channels": 32, "growth": 16, "width_factors": (1, 2, 4, 4)}
_RANET_CIFAR = _CIFAR | {"channels": 16, "growth": 6}
_RANET_C1 = _RANET_CIFAR | {"width_factors": (4, 2, 1), "scales": (1, 2, 3)}
_RANET_C2 = _RANET_CIFAR | {"width_factors": (4, 2, 2, 1), "scales": (1, 2, 2, 3)}
_RANET_C3 = _RANET_CIFAR | {"width_factors": (4, 2, 1, 1), "scales": (1, 2, 3, 3)}
_RANET_I = _IMAGENET | {"growth": 16, "width_factors": (4, 2, 2, 1), "scales": (1, 2, 3, 4)}


def _preset(
    family: type[MultiScaleConfig], base: dict[str, Any], layers: list[int], **changes: Any
) -> MultiScaleConfig:
    return family(**(base | changes), layers_per_block=tuple(layers))


PRESETS = {
    "msdnet_cifar_tiny": _preset(MSDNetConfig, _MSDNET_CIFAR, [1] * 5, growth=8),
    "msdnet_cifar_even6": _preset(MSDNetConfig, _MSDNET_CIFAR, [6] + [2] * 5),
    "msdnet_cifar_even7": _preset(MSDNetConfig, _MSDNET_CIFAR, [4] + [2] * 6),
    "msdnet_cifar_even8": _preset(MSDNetConfig, _MSDNET_CIFAR, [6] + [2] * 7),
    "msdnet_cifar_even10": _preset(MSDNetConfig, _MSDNET_CIFAR, [6] + [2] * 9),
    "msdnet_cifar_lg5": _preset(MSDNetConfig, _MSDNET_CIFAR, [1, 2, 3, 4, 5]),
    "msdnet_cifar_lg7": _preset(MSDNetConfig, _MSDNET_CIFAR, [1, 2, 3, 4, 5, 6, 7]),
    "msdnet_imagenet_step4": _preset(MSDNetConfig, _MSDNET_IMAGENET, [4] * 5),
    "msdnet_imagenet_step6": _preset(MSDNetConfig, _MSDNET_IMAGENET, [6] * 5),
    "msdnet_imagenet_step7": _preset(MSDNetConfig, _MSDNET_IMAGENET, [7] * 5),
    "msdnet_imagenet_lg6": _preset(MSDNetConfig, _MSDNET_IMAGENET, [1, 2, 3, 4, 5, 6]),
    "ranet_c1_even": _preset(RANetConfig, _RANET_C1, [4] * 6),
    "ranet_c1_lg": _preset(RANetConfig, _RANET_C1, [2, 4, 6, 8, 10, 12]),
    "ranet_c2_even": _preset(RANetConfig, _RANET_C2, [4] * 8),
    "ranet_c2_lg": _preset(RANetConfig, _RANET_C2, [2, 4, 6, 8, 10, 12, 14, 16]),
    "ranet_c3_even": _preset(RANetConfig, _RANET_C3, [4] * 8),
    "ranet_c3_lg": _preset(RANetConfig, _RANET_C3, [2, 4, 6, 8, 10, 12, 14, 16]),
    "ranet_i1": _preset(RANetConfig, _RANET_I, [8] * 8, channels=32),
    "ranet_i2": _preset(RANetConfig, _RANET_I, [8] * 8, channels=64),
    "ranet_imagenet_gcdm": _preset(
        RANetConfig, _RANET_I, [7] * 8, channels=64, width_factors=(4, 2, 1, 1)
    ),
}

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET_CROP_FRACTION = 224 / 256
_CIFAR_STATISTICS = {
    10: ((0.4914, 0.4824, 0.4467), (0.2471, 0.2435, 0.2616)),
    100: ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}


def list_models() -> list[str]:
    """Return the names of the presets."""
    return list(PRESETS)


def create_model(
    preset: str,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    **overrides: Any,
) -> MultiExitModel:
    """Make a freshly initialised model.

    Args:
        preset: One of `list_models()`.
        class_names: One for each label. Their count is the default for `num_classes`.
        preprocessing: By default the published one, or mean and std 0.5 where none fits.
        overrides: Any field of the preset's configuration, such as `num_classes`, `in_channels`,
            `image_size` or `growth`.
    """
    require_preset(preset)
    if class_names is not None:
        overrides.setdefault("num_classes", len(class_names))
    config = fields.from_mapping(type(PRESETS[preset]), asdict(PRESETS[preset]) | overrides)
    model = config.build()
    model.class_names = class_names
    model.preprocessing = (
        preprocessing or published_preprocessing(config) or neutral_preprocessing(model)
    )
    return model


def require_preset(name: str) -> None:
    if name not in PRESETS:
        close = difflib.get_close_matches(str(name), PRESETS) or PRESETS
        raise InputError(f"unknown preset {name!r}; try {', '.join(close)}")


def published_preprocessing(config: MultiScaleConfig) -> Preprocessing | None:
    """Return what the papers use for a model like this, or None if they have no such model."""
    if config.in_channels != 3:
        return None
    if config.stem == "imagenet":
        return Preprocessing(
            image_size=config.image_size,
            mean=IMAGENET_MEAN,
            std=IMAGENET_STD,
            crop_fraction=IMAGENET_CROP_FRACTION,
        )
    if config.num_classes in _CIFAR_STATISTICS:
        mean, std = _CIFAR_STATISTICS[config.num_classes]
        return Preprocessing(image_size=config.image_size, mean=mean, std=std)
    return None


def neutral_preprocessing(model: MultiExitModel) -> Preprocessing:
    """Return a preprocessing that maps pixels to [-1, 1]."""
    halves = (0.5,) * model.config.in_channels
    return Preprocessing(image_size=model.config.image_size, mean=halves, std=halves)
