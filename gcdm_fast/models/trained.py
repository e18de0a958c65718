"""A network by its name, with its published weights or with those in a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.models.backbones import create_backbone
from gcdm_fast.models.states import part_with, read_state

Size = int | tuple[int, int] | None


def trained_backbone(name: str, weights: Path | None, image_size: Size) -> nn.Module:
    """With `weights`, nothing is downloaded. A timm transformer is rebuilt for `image_size`."""
    if weights is None:
        return _resized(create_backbone(name, {}, pretrained=True), image_size)
    architecture, _, tag = name.partition(".")
    with torch.device("meta"):
        stock = create_backbone(architecture, {})
    state = weights_for(stock, weights, name)
    last = [key for key, value in stock.named_parameters() if value.ndim > 1][-1]
    options: dict[str, Any] = {"num_classes": len(state[last])}
    # Both come with the published weights, and so with any that were tuned from those.
    if tag and name.startswith("timm/"):
        options["pretrained_cfg"] = tag
    if hasattr(stock, "transform_input"):
        options["transform_input"] = True
    network = create_backbone(architecture, options)
    # The file may be for the published size, or for the one that is asked for.
    if any(k in state and state[k].shape != v.shape for k, v in network.state_dict().items()):
        network, image_size = _resized(network, image_size), None
    fill(network, state, name, weights)
    return _resized(network, image_size)


def weights_for(network: nn.Module, path: Path, name: str) -> dict[str, Tensor]:
    names = [key for key, _ in network.named_parameters()]
    if not (state := part_with(read_state(path), names, path)):
        raise InputError(f"the weights in {path} are not those of {name}: their layers differ")
    return state


def fill(network: nn.Module, state: Mapping[str, Tensor], name: str, path: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        first = " ".join(str(error).split("\n")[1].split())[:200]
        raise InputError(f"the weights in {path} are not those of {name}: {first}") from error


def _resized(network: nn.Module, image_size: Size) -> nn.Module:
    if image_size is not None and hasattr(network, "set_input_size"):
        resize: Any = network.set_input_size
        resize(img_size=fields.height_and_width(image_size))
    return network
