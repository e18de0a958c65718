"""How much of `model(images)` its stages are, and so how much of it may be skipped."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from gcdm_fast.graph.capture import capture
from gcdm_fast.graph.probe import agree, probe_images
from gcdm_fast.models import Features, ModelConfig, MultiExitModel
from gcdm_fast.models.copying import has_forward_hook

# Wide enough for a GPU's TF32 convolutions.
_TOLERANCE = 1e-2
_KNOWN_CODE = ("torch.nn.", "gcdm_fast.models.")


@dataclass(frozen=True)
class Staging:
    """`model(images)` is `core(prologue(images))`, and `core` is nothing but its stages.

    Attributes:
        prologue: What a hook or a subclass does to the images first, if anything.
        obstacle: Why the model can only be run whole, if so. `core` is then the model itself.
    """

    core: MultiExitModel
    prologue: nn.Module | None = None
    obstacle: str | None = None

    @classmethod
    def of(cls, model: MultiExitModel) -> "Staging":
        """Of an eval-mode model, whose modules the result shares."""
        is_plain = type(model).forward is MultiExitModel.forward and "forward" not in vars(model)
        is_plain = is_plain and not has_forward_hook(model)
        if is_plain and all(map(_treats_images_alike, model.modules())):
            return cls(model)
        if model._forward_hooks:
            return cls(model, obstacle="a forward hook on the model takes every exit's logits")
        probe = probe_images(model.input_shape).to(next(model.parameters()))
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(probe.device.type, enabled=False),
        ):
            try:
                return cls._watched(model, probe.clone(), is_plain)
            # The owner's code can refuse made-up images in any way, and still take real ones.
            except Exception as error:
                return cls(model, obstacle=f"the model's code fails on a trial batch ({error})")

    @classmethod
    def _watched(cls, model: MultiExitModel, probe: Tensor, is_plain: bool) -> "Staging":
        flow = _Flow(model)
        captured = capture(flow.watch, probe.clone())
        logits = captured.result
        if captured.branches_on_batch:
            return cls(model, obstacle="the model's code branches on the batch size")
        if not flow.is_stack_of_stages(logits):
            return cls(model, obstacle="the model's forward does more than run its stages in turn")
        if not agree(model(probe[:1].clone()), logits[:, :1], _TOLERANCE):
            return cls(model, obstacle="an image's logits depend on the others in its batch")
        if is_plain:
            return cls(model)
        prologue = _Prologue(model)
        _, channels, *size = prologue(probe.clone()).shape
        config = ModelConfig(
            num_classes=model.num_classes, in_channels=channels, image_size=(*size,)
        )
        stages: Any = model.stages
        core = MultiExitModel(stages, config).eval()
        if not agree(core(prologue(probe.clone())), logits, _TOLERANCE):
            return cls(model, obstacle="the model's forward cannot be parted from its stages")
        return cls(core, prologue)


def _treats_images_alike(module: nn.Module) -> bool:
    """Whether that is known without running it."""
    is_known = isinstance(module, fx.GraphModule) or type(module).__module__.startswith(_KNOWN_CODE)
    has_batch_statistics = getattr(module, "running_mean", 0) is None
    is_changed = has_forward_hook(module) or "forward" in vars(module)
    return is_known and not has_batch_statistics and not is_changed


class _Prologue(nn.Module):
    """The model with its stages replaced by one that gives back its input."""

    def __init__(self, model: MultiExitModel) -> None:
        super().__init__()
        self.shell = copy.copy(model)
        vars(self.shell)["_modules"] = {**model._modules, "stages": nn.ModuleList([_Echo()])}

    def forward(self, images: Tensor) -> Tensor:
        prepared: Tensor = self.shell(images)[0]
        return prepared


class _Echo(nn.Module):
    def forward(self, features: Features) -> tuple[Features, Tensor]:
        return (), features[0]


class _Flow(TorchFunctionMode):
    """Notes what is called once the first stage has begun, outside any stage."""

    def __init__(self, model: MultiExitModel) -> None:
        super().__init__()
        self._model, self._stages = model, list(model.stages)
        self._hooks = ExitStack()
        self._ran: list[nn.Module] = []
        self._logits: list[Tensor] = []
        self._outside: list[tuple[Any, Sequence[Any], Any]] = []

    def watch(self, images: Tensor) -> Any:
        with self:
            return self._model(images)

    def __enter__(self) -> "_Flow":
        for stage in self._stages:
            begin = stage.register_forward_pre_hook(lambda s, _: self._ran.append(s), prepend=True)
            end = stage.register_forward_hook(lambda *call: self._logits.append(call[2][1]))
            self._hooks.enter_context(begin)
            self._hooks.enter_context(end)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._hooks.close()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._ran and len(self._ran) == len(self._logits):
            self._outside.append((func, args, result))
        return result

    def is_stack_of_stages(self, output: object) -> bool:
        if self._ran != self._stages or len(self._outside) != 1:
            return False
        func, args, result = self._outside[0]
        is_stack = func is torch.stack and result is output
        return is_stack and [*map(id, args[0])] == [*map(id, self._logits)]
