"""Checkpoints written by the MSDNet, RANet and GCDM authors' code. Only this file knows their keys.

Their networks and ours have the same layers under other names. So both sets of keys are put in
the order in which the layers are built, heads last, and paired off; every shape must then agree.
"""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.models.presets import PRESETS, published_preprocessing
from gcdm_fast.models.staged import MultiExitModel
from gcdm_fast.models.states import part_with, read_state

_FAMILY_OF_ROOT = {"blocks": "msdnet", "scale_flows": "ranet"}
# The parts of their keys, ordered so that sorting by them gives our order of layers.
_KEY_PARTS = [
    *("FirstLayer", "blocks", "scale_flows", "classifier"),
    *("layers", "m", "net", "conv_down", "conv_up", "conv_normal", "conv_last", "trans", "linear"),
    *("weight", "bias", "running_mean", "running_var"),
]
# Files from old versions of torch lack these counters, and no result depends on them.
_COUNTER = "num_batches_tracked"


def load_authors_model(path: Path, into: MultiExitModel | None) -> MultiExitModel:
    """Load the file into a given model, or into the preset that has its shapes."""
    weights = _read_weights(path)
    if into is None:
        return _recognize(weights, path)
    state = _translate(weights, into)
    if state is None:
        raise InputError(f"the weights in {path} do not have the shapes of the given model")
    into.load_state_dict(state)
    return into


def _read_weights(path: Path) -> dict[str, Tensor]:
    """Return the file's weights in our order of layers."""
    weights = part_with(read_state(path), ["classifier.0.linear.bias"], path)
    keys = [key for key in weights if not key.endswith(_COUNTER)]
    parts = {part for key in keys for part in key.split(".") if not part.isdecimal()}
    if not keys or not parts.issubset(_KEY_PARTS):
        raise InputError(f"{path} is not a checkpoint of the MSDNet or RANet authors' code")
    return {key: weights[key] for key in sorted(keys, key=_position)}


def _position(key: str) -> list[int]:
    return [int(part) if part.isdecimal() else _KEY_PARTS.index(part) for part in key.split(".")]


def _recognize(weights: dict[str, Tensor], path: Path) -> MultiExitModel:
    families = {_FAMILY_OF_ROOT.get(key.partition(".")[0]) for key in weights}
    exits = sum(key.endswith(".linear.bias") for key in weights)
    classes = weights["classifier.0.linear.bias"].numel()
    for preset in PRESETS.values():
        if preset.family not in families or len(preset.layers_per_block) != exits:
            continue
        config = replace(preset, num_classes=classes)
        model = config.build_empty()
        if (state := _translate(weights, model)) is not None:
            model.load_state_dict(state, assign=True)
            model.preprocessing = published_preprocessing(config)
            return model
    raise InputError(
        f"the weights in {path} fit no preset; make their architecture with create_model, "
        "and call load_model(path, into=model)"
    )


def _translate(weights: dict[str, Tensor], model: MultiExitModel) -> dict[str, Tensor] | None:
    """Return the weights under the model's keys, or None if they do not fit it."""
    ours = model.state_dict()
    counters = {key: torch.tensor(0) for key in ours if key.endswith(_COUNTER)}
    keys = sorted((key for key in ours if key not in counters), key=lambda key: ".head." in key)
    if [ours[key].shape for key in keys] != [weight.shape for weight in weights.values()]:
        return None
    return counters | {key: w.float() for key, w in zip(keys, weights.values(), strict=True)}
