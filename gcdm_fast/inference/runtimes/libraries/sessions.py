"""A stage in ONNX Runtime or in OpenVINO. Arrays go in and come out with no copy."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from gcdm_fast.exits.plan import PrecisionPlan
from gcdm_fast.graph.nodes import UnsupportedModelError
from gcdm_fast.inference.runtimes.libraries.loading import load
from gcdm_fast.inference.runtimes.staged import Array, StageGraph, handed_shape

_FATAL_ERRORS_ONLY = 4


class _Session(ABC):
    """A `StageRunner`, which compiles again when torch's thread count changes."""

    name: str

    def __init__(self, stage: StageGraph, precision: str, plan: PrecisionPlan) -> None:
        self._library = load(self.name)
        if precision not in self._precisions():
            raise UnsupportedModelError(f"{self.name} has no {precision} on this processor")
        # Imported here because ONNX itself takes a while to load.
        from gcdm_fast.inference.runtimes.libraries.layers import write_stage

        ranges = plan.ranges if precision == "int8" else None
        self._onnx = write_stage(stage, self.name, ranges, plan.weight_bits)
        self._precision, self._chunk = precision, stage.chunk
        self._given, self._made = (
            [handed_shape(n)[1:] for n in s] for s in (stage.given, stage.made)
        )
        self._compiled: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()

    @property
    def bytes_held(self) -> int:
        return len(self._onnx) * (1 + len(self._compiled))

    def _for(self, batch: int) -> Any:
        key = torch.get_num_threads(), batch
        if (compiled := self._compiled.get(key)) is None:
            with self._lock:
                kept = {k: v for k, v in self._compiled.items() if k[0] == key[0]}
                compiled = kept.get(key) or self._compile(*key)
                self._compiled = kept | {key: compiled}
        return compiled

    def _precisions(self) -> Sequence[str]:
        return "float32", "int8"

    @abstractmethod
    def _compile(self, threads: int, batch: int) -> Any:
        """For this batch size, or for any if it is -1."""


class OnnxRuntimeStage(_Session):
    name = "onnxruntime"

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        session, inputs, outputs = self._for(-1)
        made: Sequence[Array] = session.run(outputs, dict(zip(inputs, arrays, strict=True)))
        return made

    def _compile(self, threads: int, batch: int) -> Any:
        options = self._library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ERRORS_ONLY
        # Or this stage's threads would keep the cores from the next one's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = self._library.InferenceSession(self._onnx, options, ["CPUExecutionProvider"])
        ports = session.get_inputs(), session.get_outputs()
        return session, *([port.name for port in some] for some in ports)


class OpenVinoStage(_Session):
    name = "openvino"

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        count, shared = len(arrays[0]), self._library.Tensor
        # It is faster for a known size, but each size holds the weights again.
        model, idle = self._for(count if count in (1, self._chunk) else -1)
        try:
            request = idle.pop()
        except IndexError:
            request = model.create_infer_request()
        made = [np.empty((count, *shape), np.float32) for shape in self._made]
        for index, array in enumerate(arrays):
            request.set_input_tensor(index, shared(array, True))
        for index, array in enumerate(made):
            request.set_output_tensor(index, shared(array, True))
        request.infer(share_outputs=True)
        idle.append(request)
        return made

    def _precisions(self) -> Sequence[str]:
        has_bfloat16 = "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return *super()._precisions(), *["bfloat16"] * has_bfloat16

    def _compile(self, threads: int, batch: int) -> Any:
        model = _core().read_model(self._onnx)
        model.reshape({index: [batch, *shape] for index, shape in enumerate(self._given)})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            # Pinned, the threads of two processes would share the first cores.
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_PRECISION_HINT": "bf16" if self._precision == "bfloat16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        return _core().compile_model(model, "CPU", settings), []


@cache
def _core() -> Any:
    return load("openvino").Core()
