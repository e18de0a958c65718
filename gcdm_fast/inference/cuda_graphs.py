"""Replays stages as CUDA graphs, since at small batches a GPU mostly waits for launches."""

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gcdm_fast.inference.runtime import StageCall
from gcdm_fast.models.staged import Features

# A batch is padded to the next of these. Past the last, launches no longer matter.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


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
        self._captured: dict[Any, Captured] = {}
        self._lock = threading.Lock()
        self._pool: Any = None

    @contextmanager
    def borrow(self, device: torch.device) -> Iterator[list[StageCall]]:
        """The stages, for one caller at a time."""
        with self._lock, self._on(device):
            yield [partial(self._run, index) for index in range(len(self._stages))]

    def _run(self, index: int, features: Features) -> tuple[Features, Tensor]:
        count = len(features[0])
        if count > BATCH_SIZES[-1]:
            return self._stages[index](features)
        size = BATCH_SIZES[bisect.bisect_left(BATCH_SIZES, count)]
        key = index, size, *(feature.shape[1:] for feature in features)
        if key not in self._captured:
            # Tensors made in inference mode could not be written by a later call outside it.
            with torch.inference_mode(False), torch.no_grad():
                inputs = tuple(_padded_like(feature, size) for feature in features)
                self._captured[key] = self._capture(self._stages[index], inputs)
        captured = self._captured[key]
        for padded, feature in zip(captured.inputs, features, strict=True):
            padded[:count].copy_(feature)
        captured.replay()
        return tuple(feature[:count] for feature in captured.features), captured.logits[:count]

    @contextmanager
    def _on(self, device: torch.device) -> Iterator[None]:
        with torch.cuda.device(device):
            try:
                yield
            finally:
                # The next caller may be on another stream.
                torch.cuda.current_stream().synchronize()

    def _capture(self, stage: StageCall, inputs: Features) -> Captured:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # A first run loads kernels and chooses algorithms, which a capture cannot.
        with torch.cuda.stream(stream):
            stage(inputs)
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            features, logits = stage(inputs)
        self._pool = graph.pool()
        return Captured(inputs, graph.replay, features, logits)


def _padded_like(feature: Tensor, size: int) -> Tensor:
    zeros = feature.new_zeros(size, *feature.shape[1:])
    return zeros.contiguous(memory_format=torch.channels_last) if zeros.ndim == 4 else zeros
