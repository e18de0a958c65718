"""Counting multiply-accumulate operations."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.staged import Features, MultiExitModel


def count_macs(model: MultiExitModel) -> list[int]:
    """Return, for each exit, the MACs that one image costs up to it, earlier heads included.

    Convolutions and matrix products count, at the model's configured image size.
    """
    twin = copy_module(model, share_weights=True).eval()
    weight = next(model.parameters())
    features: Features = (weight.new_zeros(1, *model.input_shape),)
    macs = []
    # Under these modes, torch calls no fused layer that has no formula.
    with torch.inference_mode(False), torch.no_grad(), weight.device, _Counter() as counter:
        for stage in twin.stages:
            features, _ = stage(features)
            macs.append(counter.flops // 2)
    return macs


class _Counter(TorchDispatchMode):
    """Torch's `FlopCounterMode`, without the second that it and meta tensors spend on imports."""

    def __init__(self) -> None:
        # Imported here because it loads Triton.
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        aten = torch.ops.aten
        attention = flop_registry[aten._scaled_dot_product_flash_attention]
        self._formulas = {aten._scaled_dot_product_flash_attention_for_cpu: attention}
        self._formulas |= flop_registry
        self.flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Such as a convolution on tensors made in inference mode.
        with self:
            result = func.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            result = func(*args, **(kwargs or {}))
            if formula := self._formulas.get(func.overloadpacket):
                self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result
