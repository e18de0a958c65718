"""Building the model that a file describes, at no more cost than its weights justify."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from gcdm_fast.errors import InputError
from gcdm_fast.models.changes import apply_changes
from gcdm_fast.models.staged import ModelConfig, MultiExitModel

# A backbone is made whole before a part of it is replaced or dropped.
_SPARE_TENSORS = 2000
_SPARE_VALUES = 2**25


class _OverBudget(BaseException):
    """Not an `Exception`, which the code that builds a network might catch."""


def build_for(
    config: ModelConfig, changes: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> MultiExitModel:
    """The model, with these weights. Nothing large is allocated before they are seen to fit."""
    values = sum(weight.numel() for weight in weights.values())
    try:
        model = build_skeleton(
            config, changes, 4 * len(weights) + _SPARE_TENSORS, 4 * values + _SPARE_VALUES
        )
    except _OverBudget:
        raise InputError("it describes a far larger model than it has weights for") from None
    check_shapes(model, weights)
    model.load_state_dict(weights, assign=True)
    if any(tensor.is_meta for tensor in _tensors(model)):  # Tables that the file does not hold.
        model = _build(config, changes, "cpu")
        model.load_state_dict(weights, assign=True)
    return model


def build_skeleton(
    config: ModelConfig,
    changes: Mapping[str, Any],
    most_tensors: float = math.inf,
    most_values: float = math.inf,
) -> MultiExitModel:
    """The model with no memory for its weights, if it can be built so."""
    try:
        with _budget(most_tensors, math.inf):
            return _build(config, changes, "meta")
    # Some backbones read their own tensors' values, and report that they cannot in any way.
    except Exception as error:
        if "meta" not in str(error).lower():
            raise
    with _budget(most_tensors, most_values):
        return _build(config, changes, "cpu")


def check_shapes(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    expected = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    found = {key: tuple(value.shape) for key, value in weights.items()}
    for key in expected | found:
        if expected.get(key) != found.get(key):
            raise InputError(
                f"the weight {key} is {found.get(key, 'absent')} in the file "
                f"and {expected.get(key, 'absent')} in the model"
            )


def _build(config: ModelConfig, changes: Mapping[str, Any], device: str) -> MultiExitModel:
    with torch.random.fork_rng(devices=[]), torch.device(device):
        model = config.build()
        apply_changes(model, changes)
    return model


@contextmanager
def _budget(tensors: float, values: float) -> Iterator[None]:
    """Stop this thread's building as soon as it asks for more, before it fills the weights in."""
    owner = threading.get_ident()

    def count(_: nn.Module, __: str, parameter: Tensor | None) -> None:
        nonlocal tensors, values
        if parameter is not None and threading.get_ident() == owner:
            tensors -= 1
            values -= parameter.numel()
            if tensors < 0 or values < 0:
                raise _OverBudget

    with register_module_parameter_registration_hook(count):
        yield


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    attributes = (value for module in model.modules() for value in vars(module).values())
    return chain(model.buffers(), (value for value in attributes if isinstance(value, Tensor)))
