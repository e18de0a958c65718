"""Counting multiply-accumulate operations."""

import copy
from itertools import chain

import torch

from gcdm_fast.models.staged import Features, MultiExitModel


def count_macs(model: MultiExitModel) -> list[int]:
    """Return, for each exit, the MACs that one image costs up to it, earlier heads included.

    Convolutions and matrix products count, at the model's configured image size.
    """
    # Imported here because it loads Triton.
    from torch.utils.flop_counter import FlopCounterMode

    # A copy with shapes only: nothing is computed, and the model's mode and statistics stay.
    tensors = chain(model.parameters(), model.buffers())
    shapes_only = copy.deepcopy(model, {id(tensor): _on_meta(tensor) for tensor in tensors}).eval()
    dtype = next(model.parameters()).dtype
    features: Features = (torch.empty(1, *model.input_shape, dtype=dtype, device="meta"),)
    macs = []
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for stage in shapes_only.stages:
            features, _ = stage(features)
            macs.append(counter.get_total_flops() // 2)
    return macs


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
