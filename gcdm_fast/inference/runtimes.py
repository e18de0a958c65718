"""Chooses the fastest runtime that can run a model."""

import threading
from collections import Counter
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from gcdm_fast import fields
from gcdm_fast.errors import InputError
from gcdm_fast.inference.eager import TorchRuntime, WholeModelRuntime, plain_inference
from gcdm_fast.inference.folding import frozen_copy
from gcdm_fast.inference.native.graph import UnsupportedModelError
from gcdm_fast.inference.native.runtime import NativeRuntime
from gcdm_fast.inference.runtime import Runtime
from gcdm_fast.inference.staging import Staging
from gcdm_fast.models import MultiExitModel
from gcdm_fast.ops.backends import tensor_core_problem

RuntimeName = Literal["auto", "native", "torch"]

# Each image shape has its own compiled program, with a packed copy of the weights.
_FEWEST_SHAPES, _MOST_SHAPES, _MOST_BYTES = 4, 64, 2**31
# With no room left, a shape is compiled once it has come often enough to pay for that.
_CALLS_BEFORE_COMPILING = 32
_NO_ROOM = "too many image sizes are compiled already"


class Choice(NamedTuple):
    runtime: Runtime
    # Why no faster one runs, or None if this is the fastest.
    reason: str | None


class Runtimes:
    """A frozen copy of a model, and a runtime for each image shape that it meets."""

    def __init__(
        self, model: MultiExitModel, name: RuntimeName = "auto", dtype: torch.dtype | None = None
    ) -> None:
        self.model = frozen_copy(model)
        self._name = fields.choice("runtime", name, get_args(RuntimeName))
        weight = next(model.parameters())
        self._dtype = dtype or weight.dtype
        if not self._dtype.is_floating_point:
            raise InputError(f"dtype must be a floating-point type, got {dtype}")
        self.device, self._own_dtype = weight.device, weight.dtype
        self.staging = Staging.of(self.model)
        self._is_plain = self.staging.prologue is None and self.staging.obstacle is None
        self._lock = threading.Lock()
        self._by_shape: dict[tuple[int, ...], Choice] = {}
        self._waiting: Counter[tuple[int, ...]] = Counter()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, as for another process, compiles again."""
        return Runtimes, (self.model, self._name, self._dtype)

    def for_shape(self, shape: tuple[int, ...]) -> Runtime:
        return (self._by_shape.get(shape) or self.choose(shape)).runtime

    def choose(self, shape: tuple[int, ...]) -> Choice:
        """The runtime for the stages' input of this shape."""
        fields.height_and_width(shape[1:])
        with self._lock, self.device:
            if shape not in self._by_shape:
                if self._is_full():
                    if len(self._waiting) > _MOST_SHAPES**2:
                        self._waiting.clear()
                    self._waiting[shape] += 1
                    if self._name == "auto" and self._waiting[shape] < _CALLS_BEFORE_COMPILING:
                        return Choice(self._torch_runtime, _NO_ROOM)
                    del self._waiting[shape], self._by_shape[next(iter(self._by_shape))]
                self._by_shape[shape] = self._build(shape)
            return self._by_shape[shape]

    def prepare(self, images: Tensor) -> tuple[Runtime, Tensor]:
        """The runtime for these images, and the images as it takes them."""
        if not isinstance(images, Tensor):
            raise TypeError(f"images must be a tensor, got {type(images).__name__}")
        if not self._is_plain:
            # The owner's code may well take other images than the stages do.
            dtype = self._dtype if self.staging.obstacle else self._own_dtype
            images = images.to(
                self.device, dtype if images.is_floating_point() else None, copy=True
            )
            if self.staging.prologue is None:
                return self.for_shape(self.model.input_shape), images
            with plain_inference(images):
                images = self.staging.prologue(images)
        self.model.check_images(images)
        runtime = self.for_shape(images.shape[1:])
        return runtime, images.detach().to(self.device, self._dtype).resolve_neg()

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
        if reason := self.staging.obstacle:
            if self._name == "native":
                raise UnsupportedModelError(f"the native runtime cannot run, since {reason}")
            return Choice(self._torch_runtime, reason)
        if self._name == "torch":
            return Choice(self._torch_runtime, "it was asked for")
        if self._name == "auto" and self.device.type != "cpu":
            return Choice(self._torch_runtime, "off the CPU, the native runtime must be asked for")
        try:
            return Choice(self._native(shape), None)
        except UnsupportedModelError as error:
            if self._name == "native":
                raise
            return Choice(self._torch_runtime, str(error))

    def _native(self, shape: tuple[int, ...]) -> Runtime:
        is_float32 = self._own_dtype == torch.float32
        if is_float32 and self.device.type == "cpu" and self._dtype == torch.float32:
            return NativeRuntime(self.staging.core, shape)
        if not is_float32 or self.device.type != "cuda":
            raise UnsupportedModelError(
                "the native runtime is for float32 on the CPU, or a float32 model on a GPU"
            )
        if problem := tensor_core_problem(self.device):
            raise UnsupportedModelError(problem)
        from gcdm_fast.inference.native.gpu.runtime import GpuRuntime

        return GpuRuntime(self.staging.core, shape, self._dtype)

    @cached_property
    def _torch_runtime(self) -> Runtime:
        kind = WholeModelRuntime if self.staging.obstacle else TorchRuntime
        return kind(self.staging.core, self._dtype)
