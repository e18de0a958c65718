"""Copying a user's module, and finding the hooks that they have put on it."""

import copy
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# These only compute a weight from others.
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def copy_module[Module: nn.Module](module: Module, share_weights: bool = False) -> Module:
    """A deep copy, also of a pruned or weight-normalised module, which `deepcopy` refuses."""
    copies: dict[int, Any] = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    if share_weights:
        copies |= {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    return copy.deepcopy(module, copies)


def has_forward_hook(module: nn.Module) -> bool:
    """Whether code of the user's runs before or after this very module's `forward`."""
    before = module._forward_pre_hooks.values()
    return bool(
        module._forward_hooks
        or any(not isinstance(hook, _WEIGHT_HOOKS) for hook in before)
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    )


def has_backward_hook(module: nn.Module) -> bool:
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
