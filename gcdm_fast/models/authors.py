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
from gcdm_fast.models.torch_files import read_torch_file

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
    _require_safe_unpickling(path)
    try:
        content = read_torch_file(path)
    # Unpickling reports a foreign or damaged file with many exception types.
    except Exception as error:
        raise InputError(
            f"{path} is not a checkpoint: it is cut off, in another format, "
            "or holds pickled code, which is never run"
        ) from error
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} is not a checkpoint: it holds no model weights")
    weights = {str(key).removeprefix("module."): value for key, value in state.items()}
    keys = [key for key in weights if not key.endswith(_COUNTER)]
    parts = {part for key in keys for part in key.split(".") if not part.isdecimal()}
    if "classifier.0.linear.bias" not in keys or not parts.issubset(_KEY_PARTS):
        raise InputError(f"{path} is not a checkpoint of the MSDNet or RANet authors' code")
    return {key: weights[key] for key in sorted(keys, key=_position)}


def _require_safe_unpickling(path: Path) -> None:
    """For a torch that was installed in spite of the package's requirements."""
    if torch.__version__ < "2.10":
        raise InputError(
            f"{path} is not opened, since a crafted file can run code in torch "
            f"{torch.__version__} (CVE-2026-24747); upgrade to torch 2.10 or later"
        )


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
