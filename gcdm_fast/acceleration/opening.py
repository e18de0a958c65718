"""A network, from the name or the file that the command is given."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from gcdm_fast.data import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.graph.exported import as_module
from gcdm_fast.models import load_model
from gcdm_fast.models.pretrained import pretrained_preprocessing
from gcdm_fast.models.trained import fill, trained_backbone, weights_for

_LIBRARIES = "torchvision/", "timm/", "transformers/"


class Opened(NamedTuple):
    network: nn.Module
    preprocessing: Preprocessing
    class_names: tuple[str, ...] | None


def open_network(name: str, weights: Path | None, changes: Mapping[str, Any]) -> Opened:
    """`changes` are to the preprocessing that its weights were published with."""
    if name.startswith(_LIBRARIES) and not Path(name).is_file():
        return _named(name, weights, changes)
    if weights is not None:
        raise InputError(f"`weights` go with a name such as timm/resnet18, and {name} is none")
    if name.endswith(".pt2"):
        return _exported(Path(name), changes)
    model = load_model(name)
    stored = vars(model.preprocessing) if model.preprocessing else {}
    return Opened(
        model,
        _stated(name, {"image_size": model.config.image_size, **stored, **changes}),
        model.class_names,
    )


def _named(name: str, weights: Path | None, changes: Mapping[str, Any]) -> Opened:
    names = None
    if name.startswith("transformers/"):
        network, names = _of_transformers(name.removeprefix("transformers/"))
        if weights is not None:
            fill(network, weights_for(network, weights, name), name, weights)
    else:
        network = trained_backbone(name, weights, changes.get("image_size"))
    return Opened(
        network.eval(), replace(pretrained_preprocessing(network, name), **changes), names
    )


def _of_transformers(name: str) -> tuple[nn.Module, tuple[str, ...] | None]:
    try:
        from transformers import AutoModelForImageClassification
    except ImportError as error:
        raise InputError("this network needs transformers: pip install transformers") from error
    try:
        network = AutoModelForImageClassification.from_pretrained(name, trust_remote_code=False)
    except ValueError as error:
        raise InputError(f"{name} is not an image classifier: {error}") from error
    names = tuple(label for _, label in sorted(network.config.id2label.items()))
    # Such as LABEL_0, or ImageNet's two cranes.
    return network, None if names[0] == "LABEL_0" or len(set(names)) < len(names) else names


def _exported(path: Path, changes: Mapping[str, Any]) -> Opened:
    with path.open("rb") as file:
        try:
            program = torch.export.load(file)
        # Torch has no one type for a file that it cannot read.
        except Exception as error:
            raise InputError(f"{path} is not a program that torch.export saved") from error
    network, shape = as_module(program)
    size = {"image_size": shape[1:]} if all(isinstance(n, int) for n in shape[1:]) else {}
    return Opened(network, _stated(str(path), {**size, **changes}), None)


def _stated(name: str, settings: Mapping[str, Any]) -> Preprocessing:
    for key, options in (("mean", "`mean` and `std`"), ("image_size", "`image_size`")):
        if key not in settings:
            raise InputError(f"{name} does not say how its images are prepared; give {options}")
    return Preprocessing(**settings)
