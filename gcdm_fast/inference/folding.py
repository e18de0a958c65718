"""A faster copy of a model, for inference only."""

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

from gcdm_fast.inference.probe import QUERIES, agree, probe_images, tensors_in
from gcdm_fast.models import Features, MultiExitModel

# Wide enough for a GPU's TF32 convolutions.
_TOLERANCE = 1e-2


def frozen_copy(model: MultiExitModel) -> MultiExitModel:
    if not isinstance(model, MultiExitModel):
        raise TypeError(f"model must be a MultiExitModel (unwrapped), got {type(model).__name__}")
    return copy.deepcopy(model).eval().requires_grad_(False)


def inference_copy(model: MultiExitModel) -> MultiExitModel:
    """Return an eval-mode copy, channels-last and with BatchNorm folded into the convolutions.

    A model that would then fail or answer differently is copied as it is. The copy's stages take
    and give what the model's do, but it cannot be trained or saved.
    """
    folded = frozen_copy(model)
    probe = probe_images(model.input_shape).to(next(model.parameters()))
    with torch.no_grad(), torch.autocast(probe.device.type, enabled=False):
        with _Watcher() as watcher:
            expected = folded(probe)
        _fold(folded, watcher.pairs())
        # Such as a view that only fits the usual layout.
        with suppress(RuntimeError):
            if agree(_with_layout(folded, torch.channels_last)(probe), expected, _TOLERANCE):
                return folded
    return _with_layout(frozen_copy(model), torch.contiguous_format)


class _Watcher(TorchFunctionMode):
    """Follows tensors through one forward pass. Unlike torch.fx, it affects no other thread."""

    def __init__(self) -> None:
        super().__init__()
        self._reads: Counter[Tensor] = Counter()
        self._weight_of: dict[Tensor, Tensor] = {}
        self._normalised: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in QUERIES:
            self._reads.update(tensors_in([args, kwargs]))
        if func is functional.conv2d and len(args) > 1:
            self._weight_of[result] = args[1]
        elif func is functional.batch_norm and args[0] in self._weight_of:
            self._normalised.append((args[0], args[1]))
        return result

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """(weight, running mean) of each convolution and BatchNorm that serve only each other."""
        return [
            (self._weight_of[feature], mean)
            for feature, mean in self._normalised
            if all(self._reads[one] == 1 for one in (feature, self._weight_of[feature], mean))
        ]


def _fold(model: nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> None:
    # A subclass or a hook may do more than is folded.
    unhooked = [m for m in model.modules() if not m._forward_hooks and not m._forward_pre_hooks]
    convolutions = {module.weight: module for module in unhooked if type(module) is nn.Conv2d}
    norms = {module.running_mean: module for module in unhooked if type(module) is nn.BatchNorm2d}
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
