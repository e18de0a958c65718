"""Saving and loading models.

A checkpoint is a safetensors file. Its tensors are the model's `state_dict`, and its metadata has
one entry, `gcdm_fast`: a JSON description. docs/models.md specifies the format. Every version must
stay readable, so module names and the defaults of configuration fields are part of it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.files import StrPath, write_atomically
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.models.authors import load_authors_model
from gcdm_fast.models.msdnet import MSDNetConfig
from gcdm_fast.models.ranet import RANetConfig
from gcdm_fast.models.staged import ModelConfig, MultiExitModel, Stage

FORMAT_VERSION = 1
FAMILIES: dict[str, type[ModelConfig]] = {
    config.family: config for config in (MSDNetConfig, RANetConfig, AttachedConfig, ModelConfig)
}

_DESCRIPTION_KEY = "gcdm_fast"
_DESCRIPTION_TYPES: dict[str, type | tuple[type, ...]] = {
    "family": str,
    "config": dict,
    "class_names": (list, type(None)),
    "preprocessing": (dict, type(None)),
    "metadata": dict,
}


def save_model(
    model: MultiExitModel, path: StrPath, *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write the weights, configuration, class names, preprocessing and metadata, atomically.

    `metadata` adds entries to `model.metadata` in the file. An existing file is replaced.
    """
    if not isinstance(model, MultiExitModel):
        raise TypeError(f"model must be a MultiExitModel (unwrapped), got {type(model).__name__}")
    if not all(isinstance(stage, Stage) for stage in model.stages):
        raise ValueError(
            "a model with folded or compiled stages cannot be saved; save its original"
        )
    description = {
        "format_version": FORMAT_VERSION,
        "family": model.config.family,
        "config": asdict(model.config),
        "class_names": model.class_names,
        "preprocessing": model.preprocessing and asdict(model.preprocessing),
        "metadata": {**model.metadata, **(metadata or {})},
    }
    try:
        text = json.dumps(description, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the metadata cannot be stored as JSON: {error}") from error
    weights = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    write_atomically(path, safetensors.torch.save(weights, {_DESCRIPTION_KEY: text}))


def load_model(
    path: StrPath, *, device: torch.device | str | None = None, into: MultiExitModel | None = None
) -> MultiExitModel:
    """Open one of our checkpoints or one of the MSDNet and RANet authors', in eval mode.

    No code from the file is run, and nothing is downloaded.

    Args:
        device: Where to put the model. By default the CPU, or wherever `into` is.
        into: A model to fill, for an architecture that the file cannot describe.
    """
    path = Path(path)
    with path.open("rb") as file:
        # A safetensors file starts with the length of its JSON header, in eight bytes.
        is_safetensors = file.read(9)[8:] == b"{"
    model = _load_ours(path, into) if is_safetensors else load_authors_model(path, into)
    return model.to(device).eval()


def _load_ours(path: Path, into: MultiExitModel | None) -> MultiExitModel:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            description = _parse(file.metadata() or {})
            # Cloned, or the weights would stay mapped to a file that may be overwritten.
            weights = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        return _restore(description, weights, into)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole checkpoint: it is cut off or damaged") from error
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _parse(metadata: Mapping[str, str]) -> dict[str, Any]:
    if _DESCRIPTION_KEY not in metadata:
        raise ValueError("it is a safetensors file, but not a gcdm_fast checkpoint")
    description = json.loads(metadata[_DESCRIPTION_KEY])
    if not isinstance(description, dict) or not isinstance(description.get("format_version"), int):
        raise ValueError("its description has no format version")
    if not 1 <= description["format_version"] <= FORMAT_VERSION:
        raise ValueError(
            f"it has format version {description['format_version']}, and this gcdm_fast reads "
            f"1 to {FORMAT_VERSION}; upgrade gcdm_fast"
        )
    for name, expected in _DESCRIPTION_TYPES.items():
        if not isinstance(description.get(name, ...), expected):
            raise ValueError(f"its description has no valid {name!r}")
    return description


def _restore(
    description: Mapping[str, Any], weights: Mapping[str, Tensor], into: MultiExitModel | None
) -> MultiExitModel:
    if into is None:
        family = FAMILIES[fields.choice("family", description["family"], FAMILIES)]
        model = fields.from_mapping(family, description["config"]).build_empty()
    else:
        model = into
    expected = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    found = {key: tuple(value.shape) for key, value in weights.items()}
    for key in expected | found:
        if expected.get(key) != found.get(key):
            raise ValueError(
                f"the weight {key} is {found.get(key, 'absent')} in the file "
                f"and {expected.get(key, 'absent')} in the model"
            )
    model.load_state_dict(weights, assign=into is None)
    preprocessing = description["preprocessing"]
    model.preprocessing = (
        fields.from_mapping(Preprocessing, preprocessing) if preprocessing is not None else None
    )
    model.class_names = description["class_names"]
    model.metadata = description["metadata"]
    return model
