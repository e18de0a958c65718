"""A faster copy of a model, for inference only."""

import copy
from contextlib import suppress

import torch
from torch.fx.experimental.optimization import fuse

from gcdm_fast.models import MultiExitModel


def inference_copy(model: MultiExitModel) -> MultiExitModel:
    """Return an eval-mode, channels-last copy with BatchNorm folded into the convolutions.

    Its stages take and give what the model's do, but are traced: it cannot be trained or saved.
    """
    folded = copy.deepcopy(model).eval().requires_grad_(False)
    for index, stage in enumerate(folded.stages):
        # A stage that cannot be traced, in whatever way that shows, is still right unfolded.
        with suppress(Exception):
            folded.stages[index] = fuse(stage, inplace=True).eval()
    for module in folded.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)
    return folded
