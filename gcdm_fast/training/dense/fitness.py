"""Whether the lean pass computes, for this very model, what autograd would."""

from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast.graph.probe import agree, probe_images
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.changes import first_difference
from gcdm_fast.models.copying import copy_module, has_backward_hook, has_forward_hook
from gcdm_fast.models.multiscale import MultiScaleConfig
from gcdm_fast.training.dense.network import DenseNetwork

_PROBE_BATCH, _LARGEST_PROBE_SIDE = 8, 64
# Rounding can switch a ReLU, and BatchNorm over a few values spreads that widely.
_TOLERANCE = 0.05


def obstacle(model: MultiExitModel) -> str | None:
    """Why the model must train under autograd, or None."""
    return _known_obstacle(model) or _measured_obstacle(model)


def _known_obstacle(model: MultiExitModel) -> str | None:
    if not isinstance(model.config, MultiScaleConfig) or model.config.collaborative:
        return "only a plain MSDNet or RANet has a faster pass"
    if type(model).forward is not MultiExitModel.forward or "forward" in vars(model):
        return "the model has a forward of its own"
    for name, module in model.named_modules():
        if has_forward_hook(module) or module._forward_pre_hooks or has_backward_hook(module):
            return f"{name or 'the model'} has a hook"
        if not module.training:
            return f"{name or 'the model'} is in eval mode"
    seen = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad or parameter in seen:
            return f"{name} is {'shared' if parameter.requires_grad else 'frozen'}"
        seen.add(parameter)
    changed = first_difference(model.config.build_empty().stages, model.stages)
    return None if changed is None else f"{'stages.' + changed if changed else 'stages'} is changed"


def _measured_obstacle(model: MultiExitModel) -> str | None:
    weight = next(model.parameters())
    # A GPU's float32 convolutions round too coarsely to compare.
    dtype = torch.float32 if weight.is_cpu else torch.float64
    channels, *size = model.input_shape
    shape = channels, *(min(side, _LARGEST_PROBE_SIDE) for side in size)
    images = probe_images(shape, _PROBE_BATCH).to(weight.device, dtype)
    twin = copy_module(model).to(dtype)
    try:
        ours, theirs = (_outcome(net, images) for net in (DenseNetwork(twin, dtype), twin))
    # A layer that looks like ours may still fail in any way.
    except Exception as error:
        return f"the faster pass fails on a trial batch ({error})"
    if all(agree(*pair, _TOLERANCE) for pair in zip(ours, theirs, strict=True)):
        return None
    return "the faster pass differs from autograd on a trial batch"


def _outcome(network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the gradient."""
    parameters: list[Any] = list(network.parameters())
    with torch.enable_grad(), torch.autocast(images.device.type, enabled=False):
        logits = network(images)
        grads = torch.autograd.grad(logits.sin().sum(), parameters, materialize_grads=True)
    return logits.detach(), torch.cat([grad.flatten() for grad in grads])
