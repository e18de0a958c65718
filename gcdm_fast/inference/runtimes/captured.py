"""A model's graph for one image shape, and the check that a runtime reproduces the model."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from gcdm_fast.graph.capture import capture
from gcdm_fast.graph.folding import fold
from gcdm_fast.graph.nodes import Graph, UnsupportedModelError
from gcdm_fast.graph.probe import probe_images, relative_error
from gcdm_fast.graph.quantisation import Ranges, measure_ranges
from gcdm_fast.graph.recognition import recognise
from gcdm_fast.inference.runtimes.eager import plain_inference
from gcdm_fast.inference.runtimes.interface import Runtime
from gcdm_fast.models import Features, MultiExitModel
from gcdm_fast.models.copying import has_forward_hook


class CapturedModel:
    """Of a float32 model in eval mode. The graph's outputs are its exits' logits."""

    def __init__(self, model: MultiExitModel, shape: Sequence[int]) -> None:
        if any(map(has_forward_hook, model.modules())):
            raise UnsupportedModelError("only PyTorch can call the model's hooks")
        self.shape, self.device = tuple(shape), next(model.parameters()).device
        self._function = partial(_exits, model)
        # The second shows whether a runtime has taken anything to depend on the batch of one.
        self.probes = probe_images(shape).to(self.device)
        with plain_inference(self.probes), self.device:
            captured = capture(self._function, self.probes[1:].clone())
            if captured.problem:
                raise UnsupportedModelError(f"the model's code {captured.problem}")
            self.graph = recognise(captured.graph)
        self._expected = torch.stack(captured.result)

    @cached_property
    def folded(self) -> Graph:
        return fold(self.graph)

    def error_of(self, runtime: Runtime) -> float:
        """Relative to the model's own logits. It catches work that the capture missed."""
        return relative_error(runtime.logits(self.probes)[:, 1:], self._expected)

    def measure_ranges(self, batches: Iterable[Tensor]) -> Ranges:
        with plain_inference(self.probes), self.device:
            return measure_ranges(self._function, self.folded, batches)


def _exits(model: MultiExitModel, images: Tensor) -> list[Tensor]:
    features: Features = (images,)
    exits = []
    for stage in model.stages:
        features, logits = stage(features)
        exits.append(logits)
    return exits
