"""Runs a model on the extension's CPU kernels."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcdm_fast.devices import cpu_by_default
from gcdm_fast.exits.plan import PrecisionPlan
from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.graph.nodes import Graph, Input, UnsupportedModelError
from gcdm_fast.inference.runtimes.cpu.program import compile_graph
from gcdm_fast.inference.runtimes.interface import AlwaysProfiled, Prediction, Profile
from gcdm_fast.inference.runtimes.staged import Array, StageGraph, handed_shape
from gcdm_fast.ops.backends.loading import extension, load_cpu

_NO_RESULTS = (None,) * 4
# Python sees Ctrl-C only between calls, so each thread gets about a quarter of a second's work.
_MACS_PER_CALL = 2 * 10**10


@cache
def best_kernels() -> Any:
    if extension is None:
        raise UnsupportedModelError(load_cpu().detail)
    return extension.network_kernels()[0]


class _Compiled:
    name = "native"

    def __init__(
        self, graph: Graph, precisions: Sequence[str], plan: PrecisionPlan, kernels: Any = None
    ) -> None:
        kernels = kernels or best_kernels()
        assert extension is not None
        if "float16" in precisions or ("bfloat16" in precisions and not kernels.has_bfloat16):
            raise UnsupportedModelError("this processor has no instructions for that precision")
        with torch.no_grad(), torch.autocast("cpu", enabled=False), cpu_by_default():
            self.program = compile_graph(
                graph,
                precisions,
                plan.ranges,
                plan.weight_bits,
                kernels,
                extension.prefer_huge_pages,
            )
        self._network = extension.Network(self.program, kernels)

    @cached_property
    def bytes_held(self) -> int:
        """About how much memory it keeps between calls."""
        steps = [step for stage in self.program.stages for step in stage.steps]
        tables = {id(t): t.nbytes for s in steps for t in (s.sources, s.weights) if t is not None}
        floats = self.program.group_size * (self.program.scratch_size + self.program.kept_size)
        return sum(tables.values()) + 4 * floats * torch.get_num_threads()


class NativeStage(_Compiled):
    """A `StageRunner`, for a stage that takes one feature and hands on at most one."""

    def __init__(self, stage: StageGraph, precision: str, plan: PrecisionPlan) -> None:
        if len(stage.given) != 1 or len(stage.made) > 2 or not stage.nodes:
            raise UnsupportedModelError("the native runtime hands over only one feature")
        (given,) = stage.given
        for node in (given, *stage.made):
            if not (node.is_map or node.channel_axis == len(node.shape) - 1):
                raise UnsupportedModelError("the native runtime hands over only channels last")
        whole = Graph([given, *stage.nodes], stage.made)
        super().__init__(whole.starting_at(given.as_a(Input, [])), [precision], plan)
        self._is_first = isinstance(given, Input)
        self._shapes = [handed_shape(node)[1:] for node in stage.made]

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        given, (channels, *size) = torch.from_numpy(arrays[0]), self.program.input_shape
        if not self._is_first:
            given = given.view(-1, *size, channels).permute(0, 3, 1, 2)
        made = [np.empty((len(given), *shape), np.float32) for shape in self._shapes]
        logits, outgoing, *_ = *map(torch.from_numpy, made), None
        threads = torch.get_num_threads()
        self._network.run(given, 0, 1, None, outgoing, [], False, [], logits, _NO_RESULTS, threads)
        return made


class NativeRuntime(_Compiled, AlwaysProfiled):
    """A `Runtime` for one image shape, with its own copy of the weights."""

    def __init__(self, graph: Graph, plan: PrecisionPlan, kernels: Any = None) -> None:
        super().__init__(graph, plan.precisions, plan, kernels)
        self._macs = max(1, sum(stage.macs for stage in self.program.stages))

    def logits(self, images: Tensor) -> Tensor:
        exits, threads, parts = len(self.program.stages), torch.get_num_threads(), []
        for part in images.split(self._part_size(threads)):
            parts.append(images.new_empty(exits, len(part), self.program.classes))
            unused = [0.0] * exits
            self._network.run(
                part, 0, exits, None, None, unused, False, [], parts[-1], _NO_RESULTS, threads
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _run(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> tuple[Prediction, Profile]:
        result = Prediction.empty(images)
        stages = range(len(thresholds) + 1)
        return result, self._fill(result, images, stages, None, thresholds, rule)

    def steps(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> Iterator[Prediction]:
        result = Prediction.empty(images)
        kept = images.new_empty(len(images), self.program.kept_size)
        for stage in range(len(thresholds) + 1):
            one = range(stage, stage + 1)
            profile = self._fill(result, images, one, kept, thresholds, rule)
            if not profile.images_by_stage[stage]:
                return
            yield result

    def _fill(
        self,
        result: Sequence[Tensor],
        images: Tensor,
        stages: range,
        kept: Tensor | None,
        thresholds: Sequence[float],
        rule: ExitRule,
    ) -> Profile:
        threads = torch.get_num_threads()
        size = self._part_size(threads)
        if images.shape[0] <= size:
            where = stages.start, stages.stop, kept, None
            deciding = thresholds, rule.score == "softmax", _mixtures(rule, stages.stop)
            return Profile(*self._network.run(images, *where, *deciding, None, result, threads))
        total = Profile([0] * len(self.program.stages))
        for start in range(0, len(images), size):
            rows = slice(start, start + size)
            own_kept = None if kept is None else kept[rows]
            part = self._fill(
                [f[rows] for f in result], images[rows], stages, own_kept, thresholds, rule
            )
            total.images_by_stage = [*map(add, total.images_by_stage, part.images_by_stage)]
            total.decision_seconds += part.decision_seconds
        return total

    def _part_size(self, threads: int) -> int:
        return max(1, threads * _MACS_PER_CALL // self._macs)


@lru_cache(maxsize=64)
def _mixtures(rule: ExitRule, exits: int) -> list[float]:
    """As `Request` in csrc/network/network.h takes them."""
    pairs = (rule.mixture(index) or (math.nan, math.nan) for index in range(exits))
    return [weight for pair in pairs for weight in pair]
