"""Cutting any network into consecutive parts, after named modules."""

import difflib
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gcdm_fast.errors import InputError
from gcdm_fast.models.probe import agree, probe_images
from gcdm_fast.models.tracing import Picker, answer_picker, extract, trace

# Wide enough for a GPU's TF32 convolutions.
_TOLERANCE = 1e-2


class Split:
    """An eval-mode network as a row of steps, which places count from the image, place 0.

    Attributes:
        cuts: The place of each named module.
        end: The place of the network's answer.
        linear: The place of the linear layer that gives that answer, if one does.
        classifier: The place of the step that holds the classifier, if there is one.
        last_block: The first place that can be cut at, and that only a head follows.
    """

    def __init__(self, network: nn.Module, names: Sequence[str], shape: Sequence[int]) -> None:
        modules = dict(network.named_modules())
        for name in names:
            if not name or name not in modules:
                hints = difflib.get_close_matches(name, modules) or dict(network.named_children())
                raise InputError(f"the backbone has no module {name!r}; try {', '.join(hints)}")
        self.network = network
        self._probe = probe_images(shape, 1).to(next(network.parameters(), torch.empty(0)))
        answer, pick, linear = _run(network, self._probe)
        if linear and any(f"{linear}.".startswith(f"{name}.") for name in names):
            linear = None
        self._nodes = trace(network, [*names, *([linear] if linear else [])], pick)
        self.end = len(self._nodes) - 1
        self.linear = self._place_of(linear) if linear else None
        self.cuts = [self._place_of(name) for name in names]
        if self.cuts != sorted(self.cuts):
            raise InputError(f"exits must be listed in the order in which they run, got {[*names]}")

        survey = _Survey(self.part(0, self.end), self._probe)
        if not answer.is_meta and not agree(survey.answer, answer, _TOLERANCE):
            raise InputError("the backbone gives another answer once torch.fx has traced it")
        self.shapes = survey.shapes
        for name, place in zip(names, self.cuts, strict=True):
            if self._is_bypassed(place):
                raise InputError(
                    f"cannot cut after {name!r}: other values bypass it; name a whole block"
                )
            if len(self.shapes[place]) not in (2, 3, 4):
                raise InputError(
                    f"{name!r} does not give one tensor of feature maps, tokens or vectors"
                )
        is_stated = getattr(network, "num_classes", None) != 0 and answer.ndim == 2
        self.classifier = survey.classifier if is_stated else None
        later = range(max(survey.last_block, self.cuts[-1]), self.end + 1)
        self.last_block = next(place for place in later if self.can_cut(place))

    def can_cut(self, place: int) -> bool:
        return len(self.shapes[place]) > 1 and not self._is_bypassed(place)

    def part(self, start: int, end: int) -> nn.Module:
        """From one place's value to another's. It shares the network's modules."""
        return extract(self.network, self._nodes[start : end + 1])

    def up_to_linear(self, start: int, place: int) -> tuple[nn.Module, nn.Linear]:
        """From `start` to the input of the linear layer at `place`, and that layer."""
        node = self._nodes[place]
        linear: Any = self.network.get_submodule(str(node.target))
        return extract(self.network, self._nodes[start:place], node.all_input_nodes[0]), linear

    def channel_axis(self, place: int) -> int:
        shape, (height, width) = self.shapes[place], self._probe.shape[2:]
        if len(shape) < 4:
            return len(shape) - 1

        def is_like_image(rows: int, columns: int) -> bool:
            return abs(rows * width - columns * height) < max(height, width)

        if is_like_image(*shape[2:]) != is_like_image(*shape[1:3]):
            return 1 if is_like_image(*shape[2:]) else 3
        # An image of one colour gives features that differ by channel, and hardly by position.
        with torch.no_grad():
            flat = self._probe[:, :, :1, :1].expand_as(self._probe).contiguous()
            feature = self.part(0, place)(flat)[0].float()
        first, last = (feature.mean(axes).var(correction=0) for axes in ((1, 2), (0, 1)))
        return 1 if first >= last else 3

    def _is_bypassed(self, place: int) -> bool:
        later = set(self._nodes[place + 1 :])
        return any(later.intersection(node.users) for node in self._nodes[:place])

    def _place_of(self, name: str) -> int:
        calls = [i for i, n in enumerate(self._nodes) if n.op == "call_module" and n.target == name]
        if len(calls) != 1:
            raise InputError(
                "an exit needs a module that runs once and holds no other exit; "
                f"{name!r} is not one"
            )
        return calls[0]


def _run(network: nn.Module, probe: Tensor) -> tuple[Tensor, Picker, str | None]:
    """The answer, how to pick it, and the name of the linear layer that gave it, if one did."""
    last: list[Any] = [None, None, None]

    def note(linear: nn.Module, _: object, output: Tensor) -> None:
        if output.ndim == 2:
            last[:] = linear, output, output._version

    linears = {m: name for name, m in network.named_modules() if isinstance(m, nn.Linear)}
    try:
        with ExitStack() as hooks, torch.inference_mode(False), torch.no_grad():
            for linear in linears:
                hooks.enter_context(linear.register_forward_hook(note))
            output = network(probe.clone())
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"the backbone does not take images of shape {tuple(probe.shape[1:])}; "
            f"check `image_size` ({error})"
        ) from error
    pick = answer_picker(output)
    answer = pick(output)
    is_direct = last[1] is answer and last[2] == answer._version
    return answer, pick, linears[last[0]] if is_direct else None


class _Survey(TorchFunctionMode):
    """Runs a traced network step by step, and notes what each step does.

    Attributes:
        shapes: Of each step's value, or empty if that is not a tensor.
        last_block: The last step with a spatial convolution or a residual addition.
        classifier: The last step with weights, if they are shaped like a classifier's.
    """

    def __init__(self, network: Any, probe: Tensor) -> None:
        super().__init__()
        self.shapes: list[tuple[int, ...]] = []
        self.last_block, self._width = 0, 0
        self.classifier: int | None = None
        shapes = self.shapes

        class Interpreter(fx.Interpreter):
            def run_node(self, n: fx.Node) -> Any:
                value = super().run_node(n)
                shapes.append(tuple(value.shape) if isinstance(value, Tensor) else ())
                return value

        with self, torch.no_grad():
            self.answer = Interpreter(network).run(probe.clone())
        if self._width != self.answer.shape[-1]:
            self.classifier = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        place = len(self.shapes)
        if func is functional.linear:
            self._note_weights(place, result, result.ndim == 2)
        elif func is functional.conv2d and len(args) > 2:
            is_pointwise = args[1].shape[2:].numel() == 1
            self._note_weights(place, result, is_pointwise and args[2] is not None)
            self.last_block = self.last_block if is_pointwise else place
        elif func in (torch.add, Tensor.add, Tensor.add_) and result.ndim > 2:
            is_residual = all(getattr(term, "shape", None) == result.shape for term in args[:2])
            self.last_block = place if is_residual else self.last_block
        return result

    def _note_weights(self, place: int, result: Tensor, may_classify: bool) -> None:
        self.classifier, self._width = (place, result.shape[1]) if may_classify else (None, 0)
