"""A faster copy of a model, for inference only."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gcdm_fast.models import Features, MultiExitModel
from gcdm_fast.models.copying import copy_module, has_forward_hook
from gcdm_fast.models.probe import QUERIES, agree, probe_images, tensors_in

# Wide enough for a GPU's TF32 convolutions.
_TOLERANCE = 1e-2


def frozen_copy(model: MultiExitModel) -> MultiExitModel:
    if not isinstance(model, MultiExitModel):
        raise TypeError(f"model must be a MultiExitModel (unwrapped), got {type(model).__name__}")
    return copy_module(model).eval().requires_grad_(False)


def inference_copy(model: MultiExitModel) -> MultiExitModel:
    """Return an eval-mode copy, channels-last and with BatchNorm folded into the convolutions.

    A model that would then fail or answer differently is copied as it is. The copy's stages take
    and give what the model's do, but it cannot be trained or saved.
    """
    folded = frozen_copy(model)
    probe = probe_images(model.input_shape, 1).to(next(model.parameters()))
    with torch.no_grad(), torch.autocast(probe.device.type, enabled=False):
        with _Watcher() as watcher:
            expected = folded(probe)
        _fold(folded, watcher.pairs())
        # Such as a view that only fits the usual layout.
        with suppress(RuntimeError):
            if agree(_with_layout(folded, torch.channels_last)(probe), expected, _TOLERANCE):
                return folded
    return _with_layout(frozen_copy(model), torch.contiguous_format)


@dataclass
class _Use:
    id: int
    reads: int = 0
    weight: "_Use | None" = None  # Of the convolution that gave the tensor.


class _Watcher(TorchFunctionMode):
    """Follows tensors through one forward pass. Unlike torch.fx, it affects no other thread."""

    def __init__(self) -> None:
        super().__init__()
        # Features are not held, since a large image's would fill the memory.
        self._uses = WeakIdKeyDictionary()
        self._normalised: list[tuple[_Use, _Use, _Use]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in QUERIES:
            for tensor in tensors_in([args, kwargs]):
                self._use(tensor).reads += 1
        if func is functional.conv2d and len(args) > 1:
            self._use(result).weight = self._use(args[1])
        elif func is functional.batch_norm and args[1] is not None:
            feature = self._use(args[0])
            if feature.weight:
                self._normalised.append((feature, feature.weight, self._use(args[1])))
        return result

    def pairs(self) -> list[tuple[int, int]]:
        """Ids of the weight and running mean of each two layers that serve only each other."""
        return [
            (weight.id, mean.id)
            for feature, weight, mean in self._normalised
            if feature.reads == weight.reads == mean.reads == 1
        ]

    def _use(self, tensor: Tensor) -> _Use:
        use: _Use = self._uses.setdefault(tensor, _Use(id(tensor)))
        return use


def _fold(model: nn.Module, pairs: list[tuple[int, int]]) -> None:
    # A subclass or a hook may do more than is folded.
    unhooked = [m for m in model.modules() if not m._forward_pre_hooks and not has_forward_hook(m)]
    unhooked = [module for module in unhooked if "forward" not in vars(module)]
    convolutions = {id(m.weight): m for m in unhooked if type(m) is nn.Conv2d}
    norms = {id(m.running_mean): m for m in unhooked if type(m) is nn.BatchNorm2d}
    replacements: dict[nn.Module, nn.Module] = {}
    for weight, mean in pairs:
        if weight in convolutions and mean in norms:
            replacements[convolutions[weight]] = fuse_conv_bn_eval(
                convolutions[weight], norms[mean]
            )
            replacements[norms[mean]] = nn.Identity()
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])


class _InferenceStage(nn.Module):
    def __init__(self, stage: nn.Module, image_layout: torch.memory_format | None) -> None:
        super().__init__()
        self.stage, self.image_layout = stage, image_layout

    def forward(self, features: Features) -> tuple[Features, Tensor]:
        if self.image_layout is not None:
            features = (features[0].contiguous(memory_format=self.image_layout),)
        result: tuple[Features, Tensor] = self.stage(features)
        return result


def _with_layout(model: MultiExitModel, layout: torch.memory_format) -> MultiExitModel:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=layout)
    for index, stage in enumerate(model.stages):
        model.stages[index] = _InferenceStage(stage, None if index else layout)
    return model.eval()
