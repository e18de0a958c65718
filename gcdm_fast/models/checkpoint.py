"""Saving and loading models.

A checkpoint is a safetensors file. Its tensors are the model's `state_dict`, and its metadata has
one entry, `gcdm_fast`: a JSON description. docs/models.md specifies the format. Every version must
stay readable, so module names and the defaults of configuration fields are part of it.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.data.preprocessing import Preprocessing
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.models.authors import load_authors_model
from gcdm_fast.models.building import build_for, check_shapes
from gcdm_fast.models.cascades import CascadeConfig
from gcdm_fast.models.changes import UndescribableError
from gcdm_fast.models.migration import adopt_version_1_heads, config_from_version_1
from gcdm_fast.models.msdnet import MSDNetConfig
from gcdm_fast.models.ranet import RANetConfig
from gcdm_fast.models.reopening import changes_of
from gcdm_fast.models.staged import ModelConfig, MultiExitModel, Stage
from gcdm_fast.tensor_files import DamagedFileError, read_tensors, write_tensors

FORMAT_VERSION = 2
FAMILIES: dict[str, type[ModelConfig]] = {
    config.family: config
    for config in (MSDNetConfig, RANetConfig, AttachedConfig, CascadeConfig, ModelConfig)
}

_DESCRIPTION_KEY = "gcdm_fast"
_DESCRIPTION_TYPES: dict[str, type | tuple[type, ...]] = {
    "family": str,
    "config": dict,
    "changes": (dict, str),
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
        raise InputError(
            "a model with folded or compiled stages cannot be saved; save its original"
        )
    try:
        changes: object = changes_of(model)
    except UndescribableError as reason:
        changes = str(reason)
    description = {
        "format_version": FORMAT_VERSION,
        "family": model.config.family,
        "config": asdict(model.config),
        "changes": changes,
        "class_names": model.class_names,
        "preprocessing": model.preprocessing and asdict(model.preprocessing),
        "metadata": checked_metadata({**model.metadata, **(metadata or {})}),
    }
    write_tensors(path, model.state_dict(), _DESCRIPTION_KEY, description)


def checked_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(metadata, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"the metadata cannot be stored as JSON: {error}") from error
    return metadata


def load_model(
    path: StrPath, *, device: torch.device | str | None = None, into: MultiExitModel | None = None
) -> MultiExitModel:
    """Open one of our checkpoints or one of the MSDNet and RANet authors', in eval mode.

    No code from the file is run, and nothing is downloaded.

    Args:
        device: Where to put the model. By default wherever `into` is, or torch's default device.
        into: A model to fill, for an architecture that the file cannot describe.
    """
    path = Path(path)
    with path.open("rb") as file:
        # A safetensors file starts with the length of its JSON header, in eight bytes.
        is_safetensors = file.read(9)[8:] == b"{"
    if device is None and into is None:
        device = torch.get_default_device()
    with torch.device("cpu"):
        model = _load_ours(path, into) if is_safetensors else load_authors_model(path, into)
    return model.to(device).eval()


def read_description(path: StrPath) -> dict[str, Any]:
    """Of one of our checkpoints, as docs/models.md specifies it."""
    with _naming(Path(path)):
        weights, description = read_tensors(Path(path), _DESCRIPTION_KEY)
        return _parse(description, weights)


def _load_ours(path: Path, into: MultiExitModel | None) -> MultiExitModel:
    with _naming(path):
        weights, description = read_tensors(path, _DESCRIPTION_KEY)
        return _restore(_parse(description, weights), weights, into)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except DamagedFileError as error:
        raise InputError(f"{path} is not a whole checkpoint: {error}") from error
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from error


def _parse(description: Any, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    if description is None:
        raise InputError("it is a safetensors file, but not a gcdm_fast checkpoint")
    if not isinstance(description, dict) or not isinstance(description.get("format_version"), int):
        raise InputError("its description has no format version")
    if not 1 <= description["format_version"] <= FORMAT_VERSION:
        raise InputError(
            f"it has format version {description['format_version']}, and this gcdm_fast reads "
            f"1 to {FORMAT_VERSION}; upgrade gcdm_fast"
        )
    if description["format_version"] == 1 and isinstance(description.get("config"), dict):
        config = config_from_version_1(description["config"], weights)
        description |= {"config": config, "changes": {}}
    for name, expected in _DESCRIPTION_TYPES.items():
        if not isinstance(description.get(name, ...), expected):
            raise InputError(f"its description has no valid {name!r}")
    return description


def _restore(
    description: Mapping[str, Any], weights: Mapping[str, Tensor], into: MultiExitModel | None
) -> MultiExitModel:
    if into is not None:
        model = into
        if description["config"].get("channel_axes", ()) is None:
            adopt_version_1_heads(model, description["config"])
        check_shapes(model, weights)
        model.load_state_dict(weights)
    elif isinstance(reason := description["changes"], str):
        raise InputError(f"{reason}, so build the model and call load_model(path, into=model)")
    else:
        family = FAMILIES[fields.choice("family", description["family"], FAMILIES)]
        config = fields.from_mapping(family, description["config"])
        model = build_for(config, description["changes"], weights)
    preprocessing = description["preprocessing"]
    model.preprocessing = (
        fields.from_mapping(Preprocessing, preprocessing) if preprocessing is not None else None
    )
    model.class_names = description["class_names"]
    model.metadata = description["metadata"]
    return model
