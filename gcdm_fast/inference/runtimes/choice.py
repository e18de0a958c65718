"""A model's runtimes: one for each image shape, built when that shape first comes."""

import threading
from collections import Counter
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.exits.plan import PrecisionPlan, RuntimeName, StageChoice
from gcdm_fast.graph.nodes import UnsupportedModelError
from gcdm_fast.inference.copies import frozen_copy
from gcdm_fast.inference.runtimes.captured import CapturedModel
from gcdm_fast.inference.runtimes.compiled import CompiledRuntime
from gcdm_fast.inference.runtimes.cpu.network import best_kernels
from gcdm_fast.inference.runtimes.eager import TorchRuntime, WholeModelRuntime, plain_inference
from gcdm_fast.inference.runtimes.fastest import Choice, Contest
from gcdm_fast.inference.runtimes.interface import Runtime
from gcdm_fast.inference.staging import Staging
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.copying import has_forward_hook
from gcdm_fast.ops.backends import backend_status, tensor_core_problem

# Each image shape has its own compiled program, with a packed copy of the weights.
_FEWEST_SHAPES, _MOST_SHAPES, _MOST_BYTES = 4, 64, 2**31
# With no room left, a shape is compiled once it has come often enough to pay for that.
_CALLS_BEFORE_COMPILING = 32
_ASKED = "it was asked for"


class Runtimes:
    """A frozen copy of a model, at its own precision unless it has a `plan`."""

    def __init__(
        self, model: MultiExitModel, name: RuntimeName = "auto", plan: PrecisionPlan | None = None
    ) -> None:
        self.model = frozen_copy(model)
        self.name = fields.choice("runtime", name, get_args(RuntimeName))
        weight = next(model.parameters())
        self.device, self._own_dtype = weight.device, weight.dtype
        self.staging = Staging.of(self.model)
        self._is_plain = self.staging.prologue is None and self.staging.obstacle is None
        self._start(plan)

    def at(self, plan: PrecisionPlan | None) -> "Runtimes":
        """The same copy of the model, at other precisions."""
        other = object.__new__(Runtimes)
        vars(other).update(vars(self))
        other._start(plan)
        return other

    def _start(self, plan: PrecisionPlan | None) -> None:
        self.plan = plan
        self.precision = plan.precision if plan else str(self._own_dtype).removeprefix("torch.")
        # For PyTorch, which has no int8 and no mixture.
        self._dtype = (
            None if self.precision in ("int8", "mixed") else getattr(torch, self.precision)
        )
        self._lock = threading.Lock()
        self._by_shape: dict[tuple[int, ...], Choice] = {}
        self._waiting: Counter[tuple[int, ...]] = Counter()
        vars(self).pop("_torch_runtime", None)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, as for another process, compiles again."""
        return Runtimes, (self.model, self.name, self.plan)

    @property
    def own_choice(self) -> Choice:
        """For images of the model's own size."""
        return self.choose(self.staging.core.input_shape)

    def for_shape(self, shape: tuple[int, ...]) -> Runtime:
        return (self._by_shape.get(shape) or self.choose(shape)).runtime

    def choose(self, shape: tuple[int, ...]) -> Choice:
        """The runtime for the stages' input of this shape."""
        fields.height_and_width(shape[1:])
        with self._lock, self.device, torch.no_grad():
            if shape not in self._by_shape:
                if self._is_full():
                    if len(self._waiting) > _MOST_SHAPES**2:
                        self._waiting.clear()
                    self._waiting[shape] += 1
                    may_wait = self.name == "auto" and self.plan is None
                    if may_wait and self._waiting[shape] < _CALLS_BEFORE_COMPILING:
                        return self._in_torch("too many image sizes are compiled already")
                    del self._waiting[shape], self._by_shape[next(iter(self._by_shape))]
                self._by_shape[shape] = self._build(shape)
            return self._by_shape[shape]

    def prepare(self, images: Tensor) -> tuple[Runtime, Tensor]:
        """The runtime for these images, and the images as it takes them."""
        images = self.stage_input(images)
        is_whole = self.staging.obstacle is not None
        return self.for_shape(self.model.input_shape if is_whole else images.shape[1:]), images

    def stage_input(self, images: Tensor) -> Tensor:
        if not isinstance(images, Tensor):
            raise TypeError(f"images must be a tensor, got {type(images).__name__}")
        if not self._is_plain:
            # The owner's code may well take other images than the stages do.
            dtype = self._dtype if self.staging.obstacle else self._own_dtype
            images = images.to(
                self.device, dtype if images.is_floating_point() else None, copy=True
            )
            if self.staging.prologue is None:
                return images
            with plain_inference(images):
                images = self.staging.prologue(images)
        self.staging.core.check_images(images)
        is_ready = images.dtype == self._own_dtype and images.device == self.device
        if is_ready and not (images.requires_grad or images.is_neg()):
            return images
        return images.detach().to(self.device, self._own_dtype).resolve_neg()

    def logits(self, images: Tensor) -> Tensor:
        """Every exit's, `[C, B, K]` in float32."""
        runtime, images = self.prepare(images)
        if not len(images):
            shape = self.model.num_exits, 0, self.model.num_classes
            return images.new_empty(shape, dtype=torch.float32)
        return runtime.logits(images)

    def _is_full(self) -> bool:
        count = len(self._by_shape)
        held = (getattr(c.runtime, "bytes_held", 0) for c in self._by_shape.values())
        return count >= _MOST_SHAPES or (count >= _FEWEST_SHAPES and sum(held) > _MOST_BYTES)

    def _build(self, shape: tuple[int, ...]) -> Choice:
        pinned = self.plan.runtimes if self.plan else None
        name = self.name if pinned is None else pinned[0]
        if pinned and self.name != "auto" and set(pinned) != {self.name}:
            raise UnsupportedModelError(f"it was measured on {name}, not on {self.name}")
        if self.plan and pinned and self.plan.device != self.device.type:
            raise UnsupportedModelError(f"it was measured on a {self.plan.device} device")
        reason = "the policy was calibrated with it" if pinned else _ASKED
        if name == "torch":
            return self._in_torch(self.staging.obstacle or reason)
        try:
            if self.staging.obstacle:
                raise UnsupportedModelError(self.staging.obstacle)
            if self._own_dtype != torch.float32:
                raise UnsupportedModelError(
                    "only PyTorch runs a model whose weights are not float32"
                )
            if self.device.type != "cpu":
                return self._on_gpu(shape, name, reason)
            if name == "compiled":
                raise UnsupportedModelError("the compiled runtime is for a GPU")
            contest = self._contest(shape)
            if name == "auto":
                return contest.fastest()
            return contest.named(pinned or [name] * self.model.num_exits, reason)
        except UnsupportedModelError as error:
            if name != "auto" or self._dtype is None:
                raise
            return self._in_torch(str(error))

    def _contest(self, shape: tuple[int, ...]) -> Contest:
        plan = self.plan or PrecisionPlan.uniform("float32", self.model.num_exits)
        if "int8" in plan.precisions:
            kernels = best_kernels()
            if not kernels.has_int8 or kernels.weight_bits < plan.weight_bits:
                raise UnsupportedModelError("this processor lacks the instructions for its int8")
        tolerance = None
        if plan.probe_error is not None and shape == self.staging.core.input_shape:
            # Another processor rounds differently, but not by more.
            tolerance = 2 * plan.probe_error + 0.01
        return Contest(CapturedModel(self.staging.core, shape), plan, tolerance)

    def _on_gpu(self, shape: tuple[int, ...], name: str, reason: str) -> Choice:
        if self._dtype is None:
            raise UnsupportedModelError("int8 runs only on the CPU")
        if name not in ("auto", "native", "compiled") or self.device.type != "cuda":
            subject = "only PyTorch runs" if name == "auto" else f"{name} cannot run"
            raise UnsupportedModelError(f"{subject} on a {self.device.type} device")
        core, obstacle, runtime = self.staging.core, None, None
        if name != "compiled":
            try:
                runtime = _native_on_gpu(core, shape, self._dtype)
            except UnsupportedModelError as error:
                if name == "native":
                    raise
                obstacle = str(error)
        if runtime is None:
            if any(map(has_forward_hook, core.modules())):
                raise UnsupportedModelError("only PyTorch can call the model's hooks")
            if not (triton := backend_status()["triton"]).available:
                raise UnsupportedModelError(triton.detail)
            runtime = CompiledRuntime(core, self._dtype)
        reason = obstacle or ("it is the fastest on a GPU" if name == "auto" else reason)
        stage = StageChoice(runtime.name, self.precision, reason)
        return Choice(runtime, [stage] * self.model.num_exits, obstacle)

    def _in_torch(self, reason: str) -> Choice:
        if self._dtype is None:
            raise UnsupportedModelError("the torch runtime has no int8")
        stage = StageChoice(self._torch_runtime.name, self.precision, reason)
        return Choice(self._torch_runtime, [stage] * self.model.num_exits, reason)

    @cached_property
    def _torch_runtime(self) -> Runtime:
        kind: Any = WholeModelRuntime if self.staging.obstacle else TorchRuntime
        runtime: Runtime = kind(self.staging.core, self._dtype)
        return runtime


def _native_on_gpu(model: MultiExitModel, shape: tuple[int, ...], dtype: torch.dtype) -> Runtime:
    if problem := tensor_core_problem(next(model.parameters()).device):
        raise UnsupportedModelError(problem)
    from gcdm_fast.inference.runtimes.gpu.replay import GpuRuntime

    return GpuRuntime(model, shape, dtype)
