"""Routes an op's call to a kernel: directly, through autograd, or through torch's dispatcher."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gcdm_fast.ops import backends
from gcdm_fast.ops.backends import Kernels
from gcdm_fast.ops.logits import Exits, first_of, stacked

Options = tuple[Any, ...]
Gradients = Sequence[Tensor | None]

# A subclass need not keep its values in its own memory.
_GRADIENT_TYPES = frozenset([Tensor, type(None)])

_IS_OLD_TORCH = torch.__version__ < "2.12"
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled


class KernelOp(ABC):
    """An op on logits, one optional extra tensor, and a tuple of constant options.

    Making an instance registers it as `torch.ops.gcdm_fast.<name>`, for `torch.compile`. Eager
    calls go around the dispatcher, which costs more than a small kernel does.
    """

    name: str
    options_schema = ""
    # How many of the outputs, from the first, have a gradient.
    differentiable = 0

    @abstractmethod
    def reference(self, logits: Tensor, extra: Tensor | None, options: Options) -> Sequence[Tensor]:
        """The outputs that users see, in plain PyTorch."""

    @abstractmethod
    def forward(
        self, kernels: Kernels, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        """Allocate the outputs, and have the kernels fill them."""

    def saved(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs that `backward` needs."""
        return outputs

    def backward(
        self,
        kernels: Kernels,
        logits: Exits,
        extra: Tensor | None,
        options: Options,
        saved: Sequence[Tensor],
        grads: Gradients,
    ) -> list[Tensor]:
        """The gradient of the logits as one tensor, then that of `extra` if it has one."""
        raise TypeError(f"{self.name} has no gradient")

    def __init__(self) -> None:
        self.registered = self._register()

    def run(
        self, backend: str, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        exits = logits if isinstance(logits, tuple) else (logits,)
        if _is_compiling() or _is_intercepted():
            return self._run_intercepted(backend, logits, extra, options)
        tracked = False
        for tensor in exits if extra is None else (*exits, extra):
            if type(tensor) is not Tensor or tensor.is_neg():
                return self._run_intercepted(backend, logits, extra, options)
            tracked = tracked or tensor.requires_grad
        kernels = backends.select(backend, exits[0], extra)
        if kernels is None or not exits[0].numel():
            return self._run_reference(logits, extra, options)
        if tracked and self.differentiable and _is_grad_enabled():
            return _KernelFunction.apply((self, kernels, options), extra, *exits)  # type: ignore[no-any-return]
        return self.forward(kernels, logits, extra, options)

    def _run_reference(
        self, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        return self.reference(*self._inputs(logits, extra), options)

    def _inputs(self, logits: Exits, extra: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.differentiable:
            return stacked(logits), extra
        return stacked(logits).detach(), None if extra is None else extra.detach()

    def _run_intercepted(
        self, backend: str, logits: Exits, extra: Tensor | None, options: Options
    ) -> Sequence[Tensor]:
        """For tensors whose memory is not ours to read: traced, transformed or subclassed."""
        first = first_of(logits)
        transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        # An exported program should run without this package.
        exporting = _is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if backends.wants_reference(backend, first, extra) or (
            backend == "auto" and (transformed or exporting)
        ):
            return self._run_reference(logits, extra, options)
        if transformed:
            raise RuntimeError(
                f"backend {backend!r} cannot run under torch.func or forward-mode AD; "
                'use backend="auto" or "reference"'
            )
        if first.numel() == 0:
            return self._run_reference(logits, extra, options)
        return self.registered(*self._inputs(logits, extra), backend, *options)  # type: ignore[no-any-return]

    def reference_backward(
        self, exits: Sequence[Tensor], extra: Tensor | None, options: Options, grads: Gradients
    ) -> list[Tensor]:
        """As `backward`, but differentiable in its turn."""
        create_graph = _is_grad_enabled()
        with torch.enable_grad():
            logits = _fresh_node(exits[0] if len(exits) == 1 else torch.stack(tuple(exits)))
            inputs = [logits]
            if extra is not None and extra.is_floating_point():
                extra = _fresh_node(extra)
                inputs.append(extra)
            outputs = self.reference(logits, extra, options)
        given = [pair for pair in zip(outputs, grads, strict=False) if pair[1] is not None]
        outputs, upstream = zip(*given, strict=True)
        return list(torch.autograd.grad(outputs, inputs, upstream, create_graph=create_graph))

    def _register(self) -> Any:
        name = f"gcdm_fast::{self.name}"
        tail = ", ".join(filter(None, ["str backend", self.options_schema])) + ") -> Tensor[]"

        def forward(kernels: Kernels, logits: Tensor, extra: Any, *options: Any) -> list[Tensor]:
            return list(self.forward(kernels, logits, extra, options))

        _define(name, f"(Tensor logits, Tensor? extra, {tail}", 2, forward)
        if self.differentiable:

            def backward(
                kernels: Kernels, logits: Tensor, extra: Any, saved: Any, grads: Any, *options: Any
            ) -> list[Tensor]:
                return self.backward(kernels, logits, extra, options, saved, grads)

            inputs = "Tensor logits, Tensor? extra, Tensor[] saved, Tensor?[] grads"
            _define(f"{name}_backward", f"({inputs}, {tail}", 4, backward)
            torch.library.register_autograd(
                name, self._registered_backward, setup_context=self._registered_context
            )
        return getattr(torch.ops.gcdm_fast, self.name).default

    def _registered_context(self, ctx: Any, inputs: Any, output: list[Tensor]) -> None:
        logits, extra, ctx.backend, *ctx.options = inputs
        ctx.mark_non_differentiable(*output[self.differentiable :])
        ctx.save_for_backward(logits, extra, *self.saved(output))

    def _registered_backward(self, ctx: Any, grads: Gradients) -> tuple[Any, ...]:
        logits, extra, *saved = ctx.saved_tensors
        grads = list(grads[: self.differentiable])
        if _needs_reference_backward(grads):
            results = self.reference_backward([logits], extra, ctx.options, grads)
        else:
            op = getattr(torch.ops.gcdm_fast, f"{self.name}_backward").default
            results = op(logits, extra, saved, grads, ctx.backend, *ctx.options)
        # Torch takes an empty list for a list of tensors, and wants as many gradients for it.
        constants: list[Any] = [[] if option in ([], ()) else None for option in ctx.options]
        return results[0], results[1] if len(results) > 1 else None, None, *constants


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[KernelOp, Kernels, Options], extra: Tensor | None, *exits: Tensor
    ) -> Sequence[Tensor]:
        op, kernels, options = ctx.call = call
        outputs = op.forward(kernels, exits if len(exits) > 1 else exits[0], extra, options)
        ctx.exit_count = len(exits)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[op.differentiable :])
        ctx.save_for_backward(extra, *exits, *op.saved(outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        op, kernels, options = ctx.call
        tensors = ctx.saved_tensors
        count = ctx.exit_count
        extra, exits, saved = tensors[0], tensors[1 : count + 1], tensors[count + 1 :]
        grads = grads[: op.differentiable]
        if grads[0] is None and grads[-1] is None:
            return tuple([None] * (count + 2))
        if _needs_reference_backward(grads) or not _GRADIENT_TYPES.issuperset(map(type, grads)):
            results = op.reference_backward(exits, extra, options, grads)
        else:
            logits = exits if count > 1 else exits[0]
            results = op.backward(kernels, logits, extra, options, saved, grads)
        grad_extra = results[1] if len(results) > 1 else None
        grad_exits: Sequence[Tensor] = results[0].unbind() if count > 1 else results[:1]
        return None, grad_extra, *grad_exits


def _is_exporting() -> bool:
    # Up to torch 2.11, the public is_exporting() is true under torch.compile too.
    compiler: Any = torch.compiler
    return bool(compiler._is_exporting_flag if _IS_OLD_TORCH else compiler.is_exporting())


def _is_intercepted() -> bool:
    # Torch has no public way to ask any of these.
    private = torch._C
    return bool(
        private._are_functorch_transforms_active()
        or private._len_torch_dispatch_stack()
        or private._is_tracing()
        or forward_ad._current_level >= 0
    )


def _needs_reference_backward(grads: Gradients) -> bool:
    if _is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return True
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    for grad in grads:
        # None of these has its values in its memory.
        if grad is not None and (grad.is_neg() or grad._is_zerotensor() or is_batched(grad)):
            return True
    return False


def _fresh_node(tensor: Tensor) -> Tensor:
    """An alias to differentiate against, so that one input made from another counts only once."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


class _NoKernels:
    """Computes nothing, so that an op's own allocations give its shapes for tracing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: None


def _define(name: str, schema: str, backend_position: int, compute: Any) -> None:
    def call_with(kernels: Kernels, arguments: tuple[Any, ...]) -> Any:
        return compute(kernels, *arguments[:backend_position], *arguments[backend_position + 1 :])

    def real(*arguments: Any) -> Any:
        return call_with(backends.require(arguments[backend_position], *arguments[:2]), arguments)

    def fake(*arguments: Any) -> Any:
        return call_with(cast(Kernels, _NoKernels()), arguments)

    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", real)
    torch.library.register_fake(name, fake)
