"""A model's own code on a GPU, through `torch.compile` and then CUDA graphs."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from gcdm_fast.graph.probe import agree
from gcdm_fast.inference.runtimes.cuda_graphs import GraphedStages
from gcdm_fast.inference.runtimes.eager import TorchRuntime
from gcdm_fast.inference.runtimes.interface import GPU_TOLERANCES, StageCall
from gcdm_fast.models import Features, MultiExitModel

# The stages of all models share one function, for which torch would allow only a few forms.
_MOST_FORMS = 1024


class CompiledRuntime(TorchRuntime):
    name = "compiled"

    def __init__(self, model: MultiExitModel, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        self.graphs = CompiledStages(self._stages)


class CompiledStages(GraphedStages):
    """Each stage is compiled for one image, and again for any more, when they first come."""

    def __init__(self, stages: Sequence[StageCall]) -> None:
        super().__init__(stages)
        self._compiled = {index: torch.compile(stage) for index, stage in enumerate(stages)}

    def _to_capture(self, index: int, inputs: Features) -> StageCall:
        if index in self._compiled and (problem := self._problem(index, inputs)):
            warnings.warn(f"stage {index} runs without torch.compile: {problem}", stacklevel=1)
            del self._compiled[index]
        return self._compiled.get(index, self._stages[index])

    def _problem(self, index: int, inputs: Features) -> str | None:
        def copies() -> Features:
            return tuple(feature.clone() for feature in inputs)  # A stage may overwrite them.

        dynamo: Any = torch._dynamo
        expected, given = self._stages[index](copies()), copies()
        for feature in given:
            dynamo.maybe_mark_dynamic(feature, 0)
        limits = {"recompile_limit": _MOST_FORMS, "accumulated_recompile_limit": _MOST_FORMS}
        try:
            with dynamo.config.patch(limits):
                actual = self._compiled[index](given)
        # The compiler has no one type for its failures.
        except Exception as error:
            return str(error).strip().partition("\n")[0]
        pairs = zip((*actual[0], actual[1]), (*expected[0], expected[1]), strict=True)
        tolerance = GPU_TOLERANCES.get(expected[1].dtype, 0)
        return None if all(agree(*pair, tolerance) for pair in pairs) else "its results differ"
