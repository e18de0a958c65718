"""Cutting any network into consecutive parts, after named modules."""

import difflib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gcdm_fast.errors import InputError
from gcdm_fast.graph.capture import Capture, capture_modules
from gcdm_fast.graph.modules import Picker, answer_picker, extract
from gcdm_fast.graph.nodes import ModuleCall, Node
from gcdm_fast.graph.probe import agree, probe_images, tensors_in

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
        answer, pick, linear = run_once(network, self._probe)
        if linear and any(f"{linear}.".startswith(f"{name}.") for name in names):
            linear = None
        opened = [*names, *([linear] if linear else [])]
        captured = capture_modules(
            lambda images: pick(network(images)),
            self._probe.clone(),
            network,
            lambda path, _: not any(name.startswith(f"{path}.") for name in opened),
        )
        if (
            problem := "branches on the batch size"
            if captured.branches_on_batch
            else captured.problem
        ):
            raise InputError(
                f"the backbone cannot be cut, since the code around the cuts {problem}"
            )
        nodes, (output,) = captured.graph
        self._nodes = nodes[: nodes.index(output) + 1]
        self._last_reads = {x: place for place, n in enumerate(self._nodes) for x in n.inputs}
        self.end = len(self._nodes) - 1
        self.linear = self._place_of(linear) if linear else None
        self.cuts = [self._place_of(name) for name in names]
        if self.cuts != sorted(self.cuts):
            raise InputError(f"exits must be listed in the order in which they run, got {[*names]}")

        if not answer.is_meta:
            self._check(captured, pick, answer)
        self.shapes = [node.shape for node in self._nodes]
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
        last_block, classifier = _survey(self._nodes)
        self.classifier = classifier if is_stated else None
        later = range(max(last_block, self.cuts[-1]), self.end + 1)
        self.last_block = next(place for place in later if self.can_cut(place))

    def can_cut(self, place: int) -> bool:
        return len(self.shapes[place]) > 1 and not self._is_bypassed(place)

    def part(self, start: int, end: int) -> nn.Module:
        """From one place's value to another's. It shares the network's modules."""
        return extract(self.network, self._nodes[start : end + 1])

    def up_to_linear(self, start: int, place: int) -> tuple[nn.Module, nn.Linear]:
        """From `start` to the input of the linear layer at `place`, and that layer."""
        node = self._nodes[place]
        assert node.call is not None
        return extract(self.network, self._nodes[start:place], node.inputs[0]), node.call.function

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

    def _check(self, captured: Capture, pick: Picker, answer: Tensor) -> None:
        """That the graph is the network, also for other shapes if it calculates with sizes."""
        trials = [(self._probe, answer)]
        with torch.no_grad():
            if captured.asks_sizes:
                pair = torch.cat([self._probe.flip(2), self._probe])
                trials = [(pair, pick(self.network(pair.clone())))]
                larger = self._probe.repeat(1, 1, 2, 2)
                # Most networks that use sizes take only one.
                with suppress(AssertionError, RuntimeError, ValueError):
                    trials.append((larger, pick(self.network(larger.clone()))))
            whole = self.part(0, self.end)
            for images, expected in trials:
                # Where the graph refuses another image size, it gives no wrong answer.
                with suppress(
                    *([AssertionError, RuntimeError] if images is not trials[0][0] else [])
                ):
                    if not agree(whole(images.clone()), expected, _TOLERANCE):
                        raise InputError("the backbone gives another answer once it is cut")

    def _is_bypassed(self, place: int) -> bool:
        return any(self._last_reads.get(node, 0) > place for node in self._nodes[:place])

    def _place_of(self, name: str) -> int:
        calls = [
            i for i, n in enumerate(self._nodes) if isinstance(n, ModuleCall) and n.path == name
        ]
        if len(calls) != 1:
            raise InputError(
                "an exit needs a module that runs once and holds no other exit; "
                f"{name!r} is not one"
            )
        place = calls[0]
        # A block may return its feature in a tuple.
        items = [n for n in self._nodes[place + 1 :] if n.inputs == [self._nodes[place]]]
        is_wrapped = not self._nodes[place].shape and len(items) == 1
        return self._nodes.index(items[0]) if is_wrapped else place


def run_once(network: nn.Module, probe: Tensor) -> tuple[Tensor, Picker, str | None]:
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


def _survey(nodes: Sequence[Node]) -> tuple[int, int | None]:
    """Two places: that of the last spatial convolution or residual addition, and that of the last
    weights if they are shaped like a classifier's."""
    last_block, classifier = 0, None
    for place, node in enumerate(nodes):
        for name, (result, *given) in _calls_in(node):
            if name == "linear":
                classifier = place if len(result) == 2 else None
            elif name == "conv2d":
                is_pointwise = given[1][2:] == (1, 1)
                classifier = place if is_pointwise and len(given) > 2 else None
                last_block = last_block if is_pointwise else place
            elif name == "add" and len(result) > 2 and given[:2] == [result, result]:
                last_block = place
            if name in ("linear", "conv2d") and result[1] != nodes[-1].shape[-1]:
                classifier = None
    return last_block, classifier


def _calls_in(node: Node) -> list[tuple[str, list[tuple[int, ...]]]]:
    if isinstance(node, ModuleCall):
        return node.inside
    if node.call is None:
        return []
    values = [torch.empty(source.shape, device="meta") for source in node.inputs]
    shapes = [tuple(tensor.shape) for tensor in tensors_in(node.call.arguments(values))]
    return [(node.call.name, [node.shape, *shapes])]
