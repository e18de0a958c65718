"""Naming a torchvision or timm network, so that a checkpoint can rebuild it without its code."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.models.presets import IMAGENET_CROP_FRACTION, IMAGENET_MEAN, IMAGENET_STD
from gcdm_fast.models.splitting import find_classifier

# With these, a checkpoint could make the libraries download or open files.
_LOADING_OPTIONS = ("pretrained", "weights", "checkpoint", "cache_dir")
# Attributes in which two networks may differ and still compute the same.
_INCIDENTAL = frozenset({"training", "num_classes", "inplace", "grad_checkpointing", "fused_attn"})


def check_options(options: object) -> None:
    if not isinstance(options, dict):
        raise ValueError(f"backbone_options must be a dict, got {options!r}")
    for name, value in options.items():
        if str(name).startswith(_LOADING_OPTIONS) or not _is_plain(value):
            raise ValueError(
                "backbone_options must describe the architecture in plain values, "
                f"got {name}={value!r}"
            )


def create_backbone(name: str, options: Mapping[str, Any], pretrained: bool = False) -> nn.Module:
    """Make "torchvision/<name>" or "timm/<name>". Only `pretrained` weights are downloaded.

    They are the library's default ones, or those named after a dot: "timm/resnet18.a1_in1k".
    """
    library, _, architecture = name.partition("/")
    if pretrained:
        architecture, _, tag = architecture.partition(".")
        by_timm = {"pretrained": True, "pretrained_cfg": tag or None}
        options = {**options, **(by_timm if library == "timm" else {"weights": tag or "DEFAULT"})}
    if library == "torchvision":
        from torchvision import models

        known, create = architecture in models.list_models(models), models.get_model
    elif library == "timm":
        try:
            import timm
        except ImportError as error:
            raise ValueError(f"the backbone {name} needs timm: pip install timm") from error
        known, create = architecture in timm.list_models(), timm.create_model
    else:
        known = False
    if not known:
        raise ValueError(f"the backbone {name!r} is not in the installed torchvision or timm")
    try:
        backbone: nn.Module = create(architecture, **options)
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"cannot make {name} with the options {options}: {error}") from error
    return backbone


def identify_backbone(
    backbone: nn.Module, input_shape: tuple[int, int, int], options: Mapping[str, Any]
) -> tuple[str, dict[str, Any]] | None:
    """Return the arguments with which `create_backbone` rebuilds this very network, if any."""
    wanted = _structure(backbone)
    for name, inferred in _candidates(backbone, input_shape):
        arguments = {**inferred, **options}
        # A candidate that refuses the options, or the meta device, is just not the answer.
        with suppress(ValueError, RuntimeError), warnings.catch_warnings(), torch.device("meta"):
            warnings.simplefilter("ignore")
            if _structure(create_backbone(name, arguments)) == wanted:
                return name, arguments
    return None


def input_channels(backbone: nn.Module) -> int:
    return next((m.in_channels for m in backbone.modules() if isinstance(m, nn.Conv2d)), 3)


def native_image_size(backbone: nn.Module) -> Any:
    """Return the size that a transformer is built for, or timm's weights were trained at."""
    return (
        getattr(backbone, "image_size", None)
        or getattr(getattr(backbone, "patch_embed", None), "img_size", None)
        or _timm_settings(backbone).get("input_size", (3, 224, 224))[1:]
    )


def pretrained_preprocessing(
    backbone: nn.Module, input_shape: tuple[int, int, int]
) -> Preprocessing | None:
    """Return timm's preprocessing for the weights, or else ImageNet's, if the channels fit."""
    settings = _timm_settings(backbone)
    preprocessing = Preprocessing(
        image_size=input_shape[1:],
        mean=settings.get("mean", IMAGENET_MEAN),
        std=settings.get("std", IMAGENET_STD),
        crop_fraction=min(1.0, settings.get("crop_pct") or IMAGENET_CROP_FRACTION),
        interpolation=settings.get("interpolation", "bilinear"),
        resize="squash" if settings.get("crop_mode") == "squash" else "cover",
    )
    return preprocessing if preprocessing.channels == input_shape[0] else None


def _timm_settings(backbone: nn.Module) -> Mapping[str, Any]:
    return getattr(backbone, "pretrained_cfg", {})


def _candidates(
    backbone: nn.Module, input_shape: tuple[int, int, int]
) -> Iterator[tuple[str, dict[str, Any]]]:
    channels, height, width = input_shape
    classifier = find_classifier(backbone)
    classes = classifier[1].out_features if classifier else 0
    if architecture := _timm_settings(backbone).get("architecture"):
        for count in (classes, 0):
            options = {"num_classes": count, "in_chans": channels}
            yield f"timm/{architecture}", options
            yield f"timm/{architecture}", options | {"img_size": [height, width]}
    elif type(backbone).__module__.startswith("torchvision.models."):
        from torchvision import models

        # A torchvision network does not remember its name, so try those from the same file.
        sized = {"image_size": height} if hasattr(backbone, "image_size") else {}
        for name in models.list_models(models):
            if models.get_model_builder(name).__module__ == type(backbone).__module__:
                yield f"torchvision/{name}", {"num_classes": classes or 1000} | sized


def _structure(network: nn.Module) -> object:
    """All that decides what a network computes, but for the values of its weights."""
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    modules = [(name, type(m), _settings(m)) for name, m in network.named_modules()]
    return shapes, modules


def _settings(module: nn.Module) -> dict[str, object]:
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in _INCIDENTAL and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)
