"""A faster copy of a model, for inference only."""

from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from gcdm_fast.graph.capture import capture_modules
from gcdm_fast.graph.nodes import Graph, ModuleCall, Node
from gcdm_fast.graph.probe import agree, probe_images
from gcdm_fast.models import Features, MultiExitModel
from gcdm_fast.models.copying import copy_module, has_forward_hook

_TOLERANCE = 1e-2


def frozen_copy(model: MultiExitModel) -> MultiExitModel:
    if not isinstance(model, MultiExitModel):
        raise TypeError(f"model must be a MultiExitModel (unwrapped), got {type(model).__name__}")
    return copy_module(model).eval().requires_grad_(False)


def in_float64(model: MultiExitModel, images: Tensor) -> Tensor | None:
    """The model's logits, unless its code cannot give them at that precision."""
    with suppress(RuntimeError), torch.no_grad():
        logits: Tensor = frozen_copy(model).double()(images.to(torch.float64, copy=True))
        return logits
    return None


def inference_copy(model: MultiExitModel) -> MultiExitModel:
    """Return an eval-mode copy, channels-last and with BatchNorm folded into the convolutions.

    A model that would then fail or answer differently is copied as it is. The copy's stages take
    and give what the model's do, but it cannot be trained or saved.
    """
    folded = frozen_copy(model)
    # Some networks magnify a GPU's rounding, which is no fault of the folding.
    if _speed_up(folded) or (
        next(model.parameters()).is_cuda and _speed_up(frozen_copy(model).double())
    ):
        return folded
    return _with_layout(frozen_copy(model), torch.contiguous_format)


def _speed_up(model: MultiExitModel) -> bool:
    """In place. Return whether it still gives the same logits."""
    probe = probe_images(model.input_shape, 1).to(next(model.parameters()))
    # Such as a view that only fits the usual layout.
    with suppress(RuntimeError), torch.no_grad(), torch.autocast(probe.device.type, enabled=False):
        captured = capture_modules(model, probe.clone(), model, lambda _, m: not m._modules)
        _fold(model, captured.graph)
        return agree(_with_layout(model, torch.channels_last)(probe), captured.result, _TOLERANCE)
    return False


def _fold(model: nn.Module, graph: Graph) -> None:
    """Join each convolution and BatchNorm that serve only each other."""
    layers: dict[Node, nn.Module] = {
        n: n.call.function for n in graph.nodes if isinstance(n, ModuleCall) and n.call
    }
    calls, readers = Counter(layers.values()), graph.readers()
    replacements: dict[nn.Module, nn.Module] = {}
    for node, norm in layers.items():
        if type(norm) is not nn.BatchNorm2d or norm.running_mean is None or not node.inputs:
            continue
        conv = layers.get(node.inputs[0])
        # A subclass or a hook may do more than is folded.
        if type(conv) is nn.Conv2d and readers[node.inputs[0]] == calls[conv] == calls[norm] == 1:
            both = conv, norm
            if not any(
                m._forward_pre_hooks or has_forward_hook(m) or "forward" in vars(m) for m in both
            ):
                replacements |= {conv: fuse_conv_bn_eval(conv, norm), norm: nn.Identity()}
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
