"""Replays stages as CUDA graphs, since at small batches a GPU mostly waits for launches."""

import bisect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdm_fast.graph_capture import GraphFamily
from gcdm_fast.inference.runtimes.interface import StageCall
from gcdm_fast.models.staged import Features

# A batch is padded to the next of these. Past the last, launches no longer matter.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Graphs are never freed, so further image sizes run without.
_MOST_GRAPHS_PER_STAGE = 4 * len(BATCH_SIZES)


class Captured(NamedTuple):
    inputs: Features
    replay: Callable[[], object]
    features: Features
    logits: Tensor


class GraphedStages:
    """Captures each stage at each batch size on first use.

    The graphs share their memory, so a stage's results last only until the next stage runs.
    """

    def __init__(self, stages: Sequence[StageCall]) -> None:
        self._stages = stages
        self._captured: list[dict[Any, Captured]] = [{} for _ in stages]
        self._uncapturable: set[int] = set()
        self._lock = threading.Lock()
        self._family: GraphFamily | None = None

    @contextmanager
    def borrow(self, device: torch.device) -> Iterator[list[StageCall]]:
        """The stages, for one caller at a time."""
        with self._lock, self._on(device):
            yield [partial(self._run, index) for index in range(len(self._stages))]

    def _run(self, index: int, features: Features) -> tuple[Features, Tensor]:
        count = len(features[0])
        captured = self._graph(index, features) if count <= BATCH_SIZES[-1] else None
        if captured is None:
            return self._stages[index](features)
        for padded, feature in zip(captured.inputs, features, strict=True):
            padded[:count].copy_(feature)
        captured.replay()
        return tuple(feature[:count] for feature in captured.features), captured.logits[:count]

    def _graph(self, index: int, features: Features) -> Captured | None:
        graphs = self._captured[index]
        size = BATCH_SIZES[bisect.bisect_left(BATCH_SIZES, len(features[0]))]
        key = size, *(feature.shape[1:] for feature in features)
        if key in graphs or index in self._uncapturable or len(graphs) == _MOST_GRAPHS_PER_STAGE:
            return graphs.get(key)
        # Tensors made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            # Indexing keeps each feature's memory layout.
            first = torch.zeros(size, dtype=torch.int64, device=features[0].device)
            try:
                graphs[key] = self._capture(index, tuple(f[first] for f in features))
            except RuntimeError as error:
                warnings.warn(f"stage {index} runs without a CUDA graph: {error}", stacklevel=1)
                self._uncapturable.add(index)
        return graphs.get(key)

    @contextmanager
    def _on(self, device: torch.device) -> Iterator[None]:
        with torch.cuda.device(device):
            try:
                yield
            finally:
                # The next caller may be on another stream.
                torch.cuda.current_stream().synchronize()

    def _capture(self, index: int, inputs: Features) -> Captured:
        self._family = self._family or GraphFamily()
        call = partial(self._to_capture(index, inputs), inputs)
        call()
        graph, (features, logits) = self._family.capture(call)
        return Captured(inputs, graph.replay, features, logits)

    def _to_capture(self, index: int, inputs: Features) -> StageCall:
        return self._stages[index]
