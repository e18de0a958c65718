"""Finds the fastest way to run a captured model on the CPU that gives the model's own logits."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gcdm_fast.exits.plan import PrecisionPlan, StageChoice
from gcdm_fast.graph.nodes import Concatenation, Convolution, UnsupportedModelError
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.cpu.network import NativeRuntime, NativeStage, best_kernels
from gcdm_fast.inference.runtimes.interface import Runtime
from gcdm_fast.inference.runtimes.libraries.loading import LIBRARIES
from gcdm_fast.inference.runtimes.libraries.sessions import OnnxRuntimeStage, OpenVinoStage
from gcdm_fast.inference.runtimes.staged import (
    StagedRuntime,
    StageGraph,
    StageRunner,
    handed_shape,
    stage_graphs,
)
from gcdm_fast.inference.runtimes.trial import Verdict, race

_RUNNERS = {runner.name: runner for runner in (NativeStage, OnnxRuntimeStage, OpenVinoStage)}
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.2}
# Below this, calling a library for each stage costs more than it could gain.
_FEWEST_MACS_FOR_A_LIBRARY = 5 * 10**7
_TIMED_BATCHES = 1, 4
_LEAD = 1.05
_FASTEST = "it is the fastest here"


class Choice(NamedTuple):
    runtime: Runtime
    stages: list[StageChoice]
    # What keeps a faster runtime from running, if anything does.
    obstacle: str | None = None


class Contest:
    def __init__(
        self, model: CapturedModel, plan: PrecisionPlan, tolerance: float | None = None
    ) -> None:
        self._model, self._plan, self._exits = model, plan, len(plan.precisions)
        widest = max(_TOLERANCES.get(precision, math.inf) for precision in plan.precisions)
        self._tolerance = widest if tolerance is None else tolerance
        self._runners: dict[tuple[int, str], StageRunner] = {}
        self._refusals: dict[str, str] = {}

    def named(self, names: Sequence[str], reason: str) -> Choice:
        """These runtimes, by stage. It raises if they cannot run, or if their logits differ."""
        try:
            runtime: Runtime
            if len(names) != self._exits:
                raise UnsupportedModelError("there must be a runtime for each stage")
            if set(names) == {"native"}:
                runtime = NativeRuntime(self._model.graph, self._plan)
            else:
                runtime = StagedRuntime(
                    self._stages, [*map(self._runner, range(self._exits), names)]
                )
            error = self._model.error_of(runtime)
        except (UnsupportedModelError, MemoryError):
            raise
        # Each library has exceptions of its own for a graph that it refuses.
        except Exception as refusal:
            cause = " ".join(str(refusal).split())[-200:]
            raise UnsupportedModelError(f"{names[0]} refuses the model ({cause})") from refusal
        if not (error <= self._tolerance and math.isfinite(error)):
            raise UnsupportedModelError(f"{runtime.name} does not reproduce this model's logits")
        pairs = zip(names, self._plan.precisions, strict=True)
        return Choice(runtime, [StageChoice(*pair, reason) for pair in pairs])

    def fastest(self) -> Choice:
        if (reason := self._why_no_library()) and (choice := self._uniform("native", reason)):
            return choice
        verdict = Verdict(self._model.graph, self._plan.precisions, best_kernels().name)
        with suppress(TypeError, ValueError):  # There is none, or it no longer runs.
            names, refusals = verdict.recall()
            self._refusals |= refusals
            return self._explained(self.named([str(name) for name in names], _FASTEST))
        self._refusals.clear()
        choices = [*filter(None, (self._uniform(name, _FASTEST) for name in _RUNNERS))]
        if not choices:
            raise UnsupportedModelError("; ".join(dict.fromkeys(self._refusals.values())))
        with suppress(UnsupportedModelError):
            if len(set(names := self._fastest_by_stage())) > 1:
                choices.append(self.named(names, _FASTEST))
        best = self._fastest_of(choices) if choices[1:] else choices[0]
        verdict.remember([[stage.runtime for stage in best.stages], self._refusals])
        return self._explained(best)

    def _explained(self, choice: Choice) -> Choice:
        if all(stage.runtime == "native" for stage in choice.stages) or not self._refusals:
            return choice
        obstacle = "; ".join(dict.fromkeys(self._refusals.values()))
        stages = [s._replace(reason=f"{s.reason} ({obstacle})") for s in choice.stages]
        return Choice(choice.runtime, stages, obstacle)

    def _why_no_library(self) -> str | None:
        nodes = self._model.graph.nodes
        layers = [node for node in nodes if isinstance(node, Convolution)]
        if sum(layer.macs for layer in layers) < _FEWEST_MACS_FOR_A_LIBRARY:
            return "the network is too small for a library to be faster"
        if 4 * sum(isinstance(node, Concatenation) for node in nodes) > len(layers) / 2:
            return "the libraries copy a dense network's features at every layer"
        return None

    def _uniform(self, name: str, reason: str) -> Choice | None:
        try:
            return self.named([name] * self._exits, reason)
        except UnsupportedModelError as refusal:
            self._refusals[name] = str(refusal)
            return None

    @cached_property
    def _stages(self) -> list[StageGraph]:
        return stage_graphs(self._model.folded)

    def _runner(self, index: int, name: str) -> StageRunner:
        if name not in _RUNNERS:
            raise UnsupportedModelError(f"{name} cannot run one stage beside other runtimes")
        if (index, name) not in self._runners:
            precision = self._plan.precisions[index]
            self._runners[index, name] = _RUNNERS[name](self._stages[index], precision, self._plan)
        return self._runners[index, name]

    def _fastest_by_stage(self) -> list[str]:
        names = ["native", *(name for name in LIBRARIES if name not in self._refusals)]

        winners = []
        for index, stage in enumerate(self._stages):
            runners = []
            for name in names:
                with suppress(UnsupportedModelError):
                    runners.append(self._runner(index, name))
            arrays = [np.ones(handed_shape(node), np.float32) for node in stage.given]
            seconds = race([partial(runner, arrays) for runner in runners])
            winners.append(runners[np.argmin(seconds)].name)
        return winners

    def _fastest_of(self, choices: Sequence[Choice]) -> Choice:
        """Ours if it is about as fast, since it starts sooner and holds less memory."""
        seconds = np.zeros(len(choices))
        for count in _TIMED_BATCHES:
            images = probe_images(self._model.shape, count)
            seconds += np.divide(race([partial(c.runtime.logits, images) for c in choices]), count)
        leads = [_LEAD if choice.runtime.name == "native" else 1 for choice in choices]
        return choices[int(np.argmin(seconds / leads))]
