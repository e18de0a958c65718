"""The models that acceleration makes of a user's network."""

import warnings
from collections.abc import Sequence

import torch
from torch import nn

from gcdm_fast.data import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.graph.exported import as_module
from gcdm_fast.models import MultiExitModel, attach_exits, cascade
from gcdm_fast.models.backbones import input_channels
from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.places import find_places

_MOST_PLACES = 10

Shape = tuple[int, ...]


def float32_copy(network: nn.Module | torch.export.ExportedProgram) -> nn.Module:
    if isinstance(network, torch.export.ExportedProgram):
        network = as_module(network)[0]
    if not isinstance(network, nn.Module):
        raise TypeError(f"the network must be a torch.nn.Module, got {type(network).__name__}")
    # These only call what they hold.
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = network.module
    network = getattr(network, "_orig_mod", network)
    if next(network.parameters(), None) is None:
        raise InputError("the network has no weights")
    return copy_module(network).float().eval().requires_grad_(False)


def with_exits(network: nn.Module, exits: Sequence[str], shape: Shape) -> MultiExitModel:
    """With no exits, the whole network is the one stage."""
    size = shape[1], shape[2]
    if not exits:
        # A network with no convolution does not tell its channels.
        stated = Preprocessing(image_size=size, mean=(0,) * shape[0], std=(1,) * shape[0])
        return cascade([(network, size if input_channels(network) == shape[0] else stated)])
    with warnings.catch_warnings():
        # Saving says so, in the words that fit here.
        warnings.filterwarnings("ignore", "torchvision and timm cannot rebuild")
        return attach_exits(network, exits, head="grid", freeze=True, image_size=size).eval()


def as_it_is(network: nn.Module, shape: Shape) -> MultiExitModel:
    plain = network if isinstance(network, MultiExitModel) else with_exits(network, (), shape)
    if plain.input_shape != shape:
        raise InputError(f"the network takes {plain.input_shape}, but got {shape}")
    if plain.num_classes < 2:
        raise InputError("the network gives one number an image, and not a logit for each class")
    return plain


def with_every_exit(network: nn.Module, shape: Shape) -> tuple[MultiExitModel | None, str | None]:
    """The network with a head at each place that could have one, or else why it has none."""
    names = [place.name for place in find_places(network, shape, _MOST_PLACES)]
    if not names:
        return None, "it has no block that an exit could follow"
    try:
        model = with_exits(network, names, shape)
    except InputError as error:
        return None, str(error)
    if model.num_exits == 1 or not model.config.ends_in_own_answer:
        return None, "it has no block that an exit could follow"
    return model, None
