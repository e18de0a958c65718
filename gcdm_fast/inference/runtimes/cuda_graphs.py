"""Replays stages as CUDA graphs, since at small batches a GPU mostly waits for launches."""

import bisect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gcdm_fast.inference.runtimes.interface import StageCall
from gcdm_fast.models.staged import Features

# A batch is padded to the next of these. Past the last, launches no longer matter.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Graphs are never freed, so further image sizes run without.
_MOST_GRAPHS_PER_STAGE = 4 * len(BATCH_SIZES)
# Torch allows a process one capture at a time.
_CAPTURE_LOCK = threading.Lock()


Result = TypeVar("Result")


def capture_graph(
    call: Callable[[], Result], stream: torch.cuda.Stream, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """The graph of a call, and the result that each replay fills again."""
    graph = torch.cuda.CUDAGraph()
    with _CAPTURE_LOCK, torch.inference_mode(False), torch.no_grad():
        stream.wait_stream(torch.cuda.current_stream())
        # A first run loads kernels and chooses algorithms, which a capture cannot.
        with torch.cuda.stream(stream):
            call()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            return graph, call()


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
        # Only captures on one stream can share a pool.
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None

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
                graphs[key] = self._capture(self._stages[index], tuple(f[first] for f in features))
            except RuntimeError as error:
                warnings.warn(f"stage {index} runs without a CUDA graph: {error}", stacklevel=1)
                self._uncapturable.add(index)
                self._pool = None
        return graphs.get(key)

    @contextmanager
    def _on(self, device: torch.device) -> Iterator[None]:
        with torch.cuda.device(device):
            try:
                yield
            finally:
                # The next caller may be on another stream.
                torch.cuda.current_stream().synchronize()

    def _capture(self, stage: StageCall, inputs: Features) -> Captured:
        stream = self._stream = self._stream or torch.cuda.Stream()
        graph, (features, logits) = capture_graph(partial(stage, inputs), stream, self._pool)
        self._pool = graph.pool()
        return Captured(inputs, graph.replay, features, logits)
