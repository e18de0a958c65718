"""Counting multiply-accumulate operations."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gcdm_fast.graph.capture import capture
from gcdm_fast.graph.schedule import schedule
from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.staged import Features, MultiExitModel
from gcdm_fast.models.wrapping import WrappedConfig


def count_macs(model: MultiExitModel) -> list[int]:
    """Return, for each exit, the MACs that one image costs up to it, earlier heads included.

    Convolutions and matrix products count, at the model's configured image size.
    """
    twin = copy_module(model, share_weights=True).eval()
    weight = next(model.parameters())
    features: Features = (weight.new_zeros(1, *model.input_shape),)
    if isinstance(model.config, WrappedConfig):
        return _by_need(twin, features[0])
    macs = []
    # Under these modes, torch calls no fused layer that has no formula.
    with torch.inference_mode(False), torch.no_grad(), weight.device, FlopCounter() as counter:
        for stage in twin.stages:
            features, _ = stage(features)
            macs.append(counter.flops // 2)
    return macs


def _by_need(model: MultiExitModel, image: Tensor) -> list[int]:
    """Each call counts for the first exit that depends on it."""
    totals: dict[str, int] = {}

    def note(name: str, _: Tensor) -> None:
        totals[name] = counter.flops // 2

    with image.device, FlopCounter() as counter:
        graph = capture(model, image, note).graph
    own = dict(zip(totals, np.diff([0, *totals.values()]).tolist(), strict=True))
    by_exit = schedule(graph._replace(outputs=graph.outputs[0].inputs))
    return list(accumulate(sum(own.get(node.name, 0) for node in nodes) for nodes in by_exit))


class FlopCounter(TorchDispatchMode):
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
