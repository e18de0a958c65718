"""Runs a whole batch, exits and all, as one CUDA graph that the host never waits for."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.graph.nodes import UnsupportedModelError
from gcdm_fast.graph.probe import agree
from gcdm_fast.graph_capture import GraphFamily
from gcdm_fast.inference.copies import in_float64
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.gpu.program import Program
from gcdm_fast.inference.runtimes.gpu.slots import MOST_SLOTS, Launches, Slots, plan_launches
from gcdm_fast.inference.runtimes.interface import GPU_TOLERANCES, Prediction, Profile
from gcdm_fast.models import MultiExitModel

# Of one set of slots. Larger batches go in parts, which also keeps offsets within 32 bits.
_MOST_ELEMENTS = 2**29
# Each policy has its own, so a service that retunes its thresholds would collect them.
_MOST_GRAPHS = 64
_MOST_ROUNDING, _EXACT = 0.5, 1e-3


class GpuRuntime:
    """A `Runtime` for one image shape, with its own copy of a float32, eval-mode model's weights.

    On the CPU it runs in Triton's interpreter, for tests.
    """

    name = "native"

    def __init__(self, model: MultiExitModel, shape: Sequence[int], dtype: torch.dtype) -> None:
        if dtype not in GPU_TOLERANCES:
            raise UnsupportedModelError(f"the native runtime has no {dtype}")
        captured = CapturedModel(model, shape)
        self._compile(captured, dtype, _convolutions_use_tf32(captured.device))
        error = captured.error_of(self)
        # Some networks magnify rounding, in PyTorch too. With none, a fault would still show.
        is_rounding = GPU_TOLERANCES[dtype] < error < _MOST_ROUNDING and _is_exact(model, captured)
        if not (error <= GPU_TOLERANCES[dtype] or is_rounding):
            raise UnsupportedModelError("the native runtime does not reproduce this model's logits")

    def _compile(self, captured: CapturedModel, dtype: torch.dtype, tf32: bool) -> None:
        with torch.no_grad(), torch.autocast(captured.device.type, enabled=False):
            self.program = Program(captured.graph, dtype, captured.device, tf32)
        if self.program.sample_size > _MOST_ELEMENTS:
            raise UnsupportedModelError("the native runtime has no room for images this large")
        fitting = min(_MOST_ELEMENTS // self.program.sample_size, MOST_SLOTS)
        self._part_size = 1 << fitting.bit_length() - 1
        self._launches: dict[int, Launches] = {}
        self._slots: dict[int, Slots] = {}
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._family: GraphFamily | None = None
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    @property
    def bytes_held(self) -> int:
        """About how much memory it keeps between calls."""
        slots = sum(self._slots) * self.program.sample_size * self.program.dtype.itemsize
        return slots + sum(table.nbytes for table in self.program.tables)

    def logits(self, images: Tensor) -> Tensor:
        logits = self.program.tables.constants.new_empty(
            len(self.program.stages), len(images), self.program.classes
        )
        with self._turn():
            places = logits.split(self._part_size, dim=1)
            for part, place in zip(self._parts(images), places, strict=True):
                place.copy_(self._replay(part, Slots.logits)[1][:, : len(part)])
        return logits

    def run(self, images: Tensor, thresholds: Sequence[float], rule: ExitRule) -> Prediction:
        call = _classify, tuple(thresholds), rule, False
        # With one image, each microsecond before the replay counts.
        with self._lock:
            self._await_last_caller()
            return _joined([self._replay(part, *call)[0].answers() for part in self._parts(images)])

    def profile(self, images: Tensor, thresholds: Sequence[float], rule: ExitRule) -> Profile:
        call = _classify, tuple(thresholds), rule, images.is_cuda
        counts, seconds = [], 0.0
        with self._turn():
            for part in self._parts(images):
                slots, timer = self._replay(part, *call)
                counts.append(slots.running[: len(thresholds) + 1, 0].tolist())
                seconds += timer.seconds()
        return Profile([*map(sum, zip(*counts, strict=True))], seconds)

    def steps(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> Iterator[Prediction]:
        # In slots of its own, since the caller may pause for as long as it likes.
        parts = []
        with self._turn():
            for part in self._parts(images):
                parts.append(self._new_slots(_slots_for(part)))
                parts[-1].admit(part)
        runs = [slots.stages(thresholds, rule) for slots in parts]
        for stage in range(len(thresholds) + 1):
            with self._turn():
                deque(map(next, runs), maxlen=0)
                result = _joined([slots.answers() for slots in parts])
                is_done = not any(slots.running[stage + 1, 0] for slots in parts)
            yield result
            if is_done:
                return

    def _parts(self, images: Tensor) -> Sequence[Tensor]:
        return images.split(self._part_size) if images.shape[0] > self._part_size else [images]

    def _new_slots(self, size: int) -> Slots:
        # Tensors made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False):
            if size not in self._launches:
                self._launches[size] = plan_launches(self.program, size)
            return Slots(self.program, size, self._launches[size])

    def _replay[Result](
        self, images: Tensor, queue: Callable[..., Result], *options: Any
    ) -> tuple[Slots, Result]:
        """`queue(slots, *options)` on these images, from a graph made on first use."""
        size = _slots_for(images)
        if size not in self._slots:
            self._slots[size] = self._new_slots(size)
        slots, key = self._slots[size], (size, queue, options)
        if images.is_cuda and key not in self._graphs:
            with torch.cuda.device(images.device), torch.inference_mode(False), torch.no_grad():
                if self._family is None or len(self._graphs) == _MOST_GRAPHS:
                    self._family, self._graphs = GraphFamily(), {}
                queue(slots, *options)
                self._graphs[key] = self._family.capture(partial(queue, slots, *options))
        slots.admit(images)
        if not images.is_cuda:
            return slots, queue(slots, *options)
        graph, result = self._graphs[key]
        graph.replay()
        return slots, result

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """One caller at a time has the slots."""
        device = self.program.device
        with (
            self._lock,
            torch.cuda.device(device.index) if device.type == "cuda" else nullcontext(),
        ):
            self._await_last_caller()
            yield

    def _await_last_caller(self) -> None:
        """Who may have queued work on another stream."""
        if (index := self.program.device.index) is None:
            return
        # The public torch.cuda.current_stream takes longer than a launch does.
        if (
            self._stream is None
            or torch._C._cuda_getCurrentRawStream(index) != self._stream.cuda_stream
        ):
            stream = torch.cuda.current_stream(index)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream


def _is_exact(model: MultiExitModel, captured: CapturedModel) -> bool:
    """Whether the same steps in full float32 give the model's logits in float64."""
    unrounded = object.__new__(GpuRuntime)
    unrounded._compile(captured, torch.float32, tf32=False)
    expected = in_float64(model, captured.probes)
    return expected is not None and agree(unrounded.logits(captured.probes), expected, _EXACT)


class _Timer:
    """Adds up the device's time for what is queued inside it, in a graph too."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._events: list[torch.cuda.Event] = []

    def __enter__(self, *_: object) -> None:
        if self._enabled:
            self._events.append(torch.cuda.Event(enable_timing=True, external=True))
            self._events[-1].record()

    __exit__ = __enter__

    def seconds(self) -> float:
        pairs = zip(self._events[::2], self._events[1::2], strict=True)
        return float(sum(start.elapsed_time(end) for start, end in pairs) / 1000)


def _classify(slots: Slots, thresholds: Sequence[float], rule: ExitRule, timed: bool) -> _Timer:
    timer = _Timer(timed)
    deque(slots.stages(thresholds, rule, timer), maxlen=0)
    return timer


def _slots_for(images: Tensor) -> int:
    return 1 << (images.shape[0] - 1).bit_length()


def _convolutions_use_tf32(device: torch.device) -> bool:
    """As torch's own do by default."""
    if device.type == "cpu" or torch.version.hip:
        return False
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32")


def _joined(parts: list[Prediction]) -> Prediction:
    return parts[0] if len(parts) == 1 else Prediction(*map(torch.cat, zip(*parts, strict=True)))
