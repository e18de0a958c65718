"""A network, from the name or the file that the command is given."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.data import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.graph.exported import as_module
from gcdm_fast.models import load_model
from gcdm_fast.models.backbones import create_backbone
from gcdm_fast.models.pretrained import pretrained_preprocessing
from gcdm_fast.models.torch_files import read_torch_file

_LIBRARIES = "torchvision/", "timm/", "transformers/"
_STATE_KEYS = "state_dict", "model_state_dict", "model"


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
            _fill(network, _read_state(weights), name, weights)
    else:
        state = None if weights is None else _read_state(weights)
        options = {} if state is None else {"num_classes": _class_count(state)}
        architecture = name if state is None else name.partition(".")[0]
        network = create_backbone(architecture, options, pretrained=state is None)
        # A transformer is built for one size.
        if hasattr(network, "set_input_size") and "image_size" in changes:
            resize: Any = network.set_input_size
            resize(img_size=fields.height_and_width(changes["image_size"]))
        if state is not None and weights is not None:
            _fill(network, state, name, weights)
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


def _read_state(path: Path) -> dict[str, Tensor]:
    try:
        content = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except OSError:
        raise
    # A foreign or damaged file raises many types.
    except Exception as error:
        raise InputError(
            f"{path} holds no weights: it is cut off, in another format, or holds pickled code, "
            "which is never run. Save the network's state_dict()"
        ) from error
    if isinstance(content, dict):
        content = next(
            (content[k] for k in _STATE_KEYS if isinstance(content.get(k), dict)), content
        )
    if not (isinstance(content, dict) and content and all(map(torch.is_tensor, content.values()))):
        raise InputError(f"{path} holds no state_dict")
    # What wrappers put before every name.
    for prefix in ("module.", "_orig_mod.", "model."):
        if all(str(key).startswith(prefix) for key in content):
            content = {key.removeprefix(prefix): value for key, value in content.items()}
    return dict(content)


def _class_count(state: Mapping[str, Tensor]) -> int:
    """A safetensors file sorts its names, so the classifier is found by its own."""
    ends = ("fc", "head", "heads", "classifier")
    layers = [
        k
        for k, v in state.items()
        if k.split(".")[0] in ends and k.endswith("weight") and v.ndim > 1
    ]
    return len(state[max(layers)]) if layers else 1000


def _fill(network: nn.Module, state: Mapping[str, Tensor], name: str, path: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        first = " ".join(str(error).split("\n")[1].split())[:200]
        raise InputError(f"the weights in {path} are not those of {name}: {first}") from error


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
