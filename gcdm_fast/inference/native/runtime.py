"""Runs a model on the extension's CPU kernels."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import add

import torch
from torch import Tensor

from gcdm_fast.inference.native.capture import capture
from gcdm_fast.inference.native.graph import UnsupportedModelError
from gcdm_fast.inference.native.program import compile_graph
from gcdm_fast.inference.runtime import AlwaysProfiled, Prediction, Profile
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.probe import agree, probe_images
from gcdm_fast.ops.backends.loading import extension, load_cpu

_NO_RESULTS = (None,) * 4
_PROBE_TOLERANCE = 1e-3
# Python sees Ctrl-C only between calls, so each thread gets about a quarter of a second's work.
_MACS_PER_CALL = 2 * 10**10


class NativeRuntime(AlwaysProfiled):
    """A `Runtime` for one image shape, with its own copy of an eval-mode model's weights."""

    name = "native"

    def __init__(
        self, model: MultiExitModel, shape: Sequence[int], instruction_set: str | None = None
    ) -> None:
        if extension is None:
            raise UnsupportedModelError(load_cpu().detail)
        instruction_set = instruction_set or load_cpu().detail

        def allocate(floats: int) -> Tensor:
            memory = torch.empty(floats, dtype=torch.float32)
            extension.prefer_huge_pages(memory)
            return memory

        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            probe = probe_images(shape, 1)
            graph, expected = capture(model, probe)
            lanes, max_panel_vectors = extension.panel_shape(instruction_set)
            self.program = compile_graph(graph, lanes, max_panel_vectors, allocate)
        self._network = extension.Network(self.program, instruction_set)
        self._macs = max(1, sum(stage.macs for stage in self.program.stages))
        # Catches a model that does something behind the capture's back.
        if not agree(self.logits(probe), expected, _PROBE_TOLERANCE):
            raise UnsupportedModelError("the native runtime does not reproduce this model's logits")

    @cached_property
    def bytes_held(self) -> int:
        """About how much memory it keeps between calls."""
        steps = [step for stage in self.program.stages for step in stage.steps]
        tables = {id(t): t.nbytes for s in steps for t in (s.sources, s.weights) if t is not None}
        floats = self.program.group_size * (self.program.scratch_size + self.program.kept_size)
        return sum(tables.values()) + 4 * floats * torch.get_num_threads()

    def logits(self, images: Tensor) -> Tensor:
        exits, threads, parts = len(self.program.stages), torch.get_num_threads(), []
        for part in images.split(self._part_size(threads)):
            parts.append(images.new_empty(exits, len(part), self.program.classes))
            unused = [0.0] * exits
            self._network.run(part, 0, exits, None, unused, False, parts[-1], _NO_RESULTS, threads)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _run(
        self, images: Tensor, thresholds: Sequence[float], softmax_score: bool
    ) -> tuple[Prediction, Profile]:
        result = Prediction.empty(images)
        stages = range(len(thresholds) + 1)
        return result, self._fill(result, images, stages, None, thresholds, softmax_score)

    def steps(
        self, images: Tensor, thresholds: Sequence[float], softmax_score: bool
    ) -> Iterator[Prediction]:
        result = Prediction.empty(images)
        kept = images.new_empty(len(images), self.program.kept_size)
        for stage in range(len(thresholds) + 1):
            one = range(stage, stage + 1)
            profile = self._fill(result, images, one, kept, thresholds, softmax_score)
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
        softmax_score: bool,
    ) -> Profile:
        threads = torch.get_num_threads()
        size, rule = self._part_size(threads), (thresholds, softmax_score)
        if images.shape[0] <= size:
            run = self._network.run
            return Profile(
                *run(images, stages.start, stages.stop, kept, *rule, None, result, threads)
            )
        total = Profile([0] * len(self.program.stages))
        for start in range(0, len(images), size):
            rows = slice(start, start + size)
            own_kept = None if kept is None else kept[rows]
            part = self._fill([f[rows] for f in result], images[rows], stages, own_kept, *rule)
            total.images_by_stage = [*map(add, total.images_by_stage, part.images_by_stage)]
            total.decision_seconds += part.decision_seconds
        return total

    def _part_size(self, threads: int) -> int:
        return max(1, threads * _MACS_PER_CALL // self._macs)
