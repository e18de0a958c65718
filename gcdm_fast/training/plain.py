"""Any model under autograd and autocast."""

import torch
from torch import Tensor, nn

from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.copying import copy_module
from gcdm_fast.training.hardware import autocast


class PlainNetwork(nn.Module):
    def __init__(
        self, model: MultiExitModel, dtype: torch.dtype, layout: torch.memory_format
    ) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.layout = layout

    def forward(self, images: Tensor) -> Tensor:
        if self.layout == torch.contiguous_format:
            images = images.contiguous()
        with autocast(images.device, self.dtype):
            logits: Tensor = self.model(images)
        return logits


def use_fastest_layout(model: MultiExitModel) -> torch.memory_format:
    """Put the convolutions channels last, unless the model's code takes views that forbid it."""
    _lay_out(model, torch.channels_last)
    if all(type(m).__module__.startswith(("torch.nn.", "gcdm_fast.")) for m in model.modules()):
        return torch.channels_last
    probe = probe_images(model.input_shape).to(next(model.parameters()))
    try:
        with torch.no_grad():
            twin = copy_module(model, share_weights=True).eval()
            twin(probe.contiguous(memory_format=torch.channels_last))
    # The owner's code can refuse made-up images in any way, and is then left as it was written.
    except Exception:
        _lay_out(model, torch.contiguous_format)
        return torch.contiguous_format
    return torch.channels_last


def _lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=layout)
