"""Finding out what a checkpoint needs, to open as the model that it was saved from."""

import torch
from torch import Tensor, nn

from gcdm_fast.errors import InputError
from gcdm_fast.graph.probe import agree, probe_images
from gcdm_fast.models.building import build_for, build_skeleton
from gcdm_fast.models.changes import Changes, UndescribableError, describe_changes
from gcdm_fast.models.copying import copy_module, has_forward_hook
from gcdm_fast.models.staged import MultiExitModel

# Wide enough for a GPU's TF32 convolutions.
_TOLERANCE = 1e-2


def changes_of(model: MultiExitModel) -> Changes:
    """What makes the model that `model.config` builds into this one."""
    if type(model).forward is not MultiExitModel.forward or "forward" in vars(model):
        raise UndescribableError("the model has a forward of its own")
    if not model.config.is_buildable:
        raise UndescribableError("the model's code is its owner's")
    stock = build_skeleton(model.config, {})
    changes = describe_changes(_stages_only(stock), _stages_only(model))
    # A hook that only watches need not be kept.
    if any(map(has_forward_hook, model.modules())):
        _require_same_logits(model, changes, "a hook changes what the model computes")
    return changes


def check_reopens(model: MultiExitModel) -> None:
    """Build the model as `load_model` would, and compare the two's logits."""
    _require_same_logits(model, changes_of(model), "it differs in a way that no checkpoint holds")


def _require_same_logits(model: MultiExitModel, changes: Changes, otherwise: str) -> None:
    weight = next(model.parameters())
    try:
        reopened = build_for(model.config, changes, model.state_dict()).to(weight.device)
    except InputError as error:
        raise UndescribableError(str(error)) from error
    probe = probe_images(model.input_shape, 1).to(weight)

    def logits(network: nn.Module) -> Tensor:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            result: Tensor = network.eval()(probe)
        return result

    if not agree(logits(reopened), logits(copy_module(model, share_weights=True)), _TOLERANCE):
        raise UndescribableError(otherwise)


def _stages_only(model: MultiExitModel) -> nn.Module:
    """Its modules, without the attributes and methods that a user may have added to it."""
    return nn.ModuleDict(dict(model.named_children()))
