"""Cutting any network into consecutive parts, after named modules, with torch.fx."""

import difflib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn


class Split(NamedTuple):
    """A network in pieces. The pieces share its modules."""

    parts: list[nn.Module]  # One for each cut, ending with the named module.
    outputs: list[Tensor]  # What each part gives for the probe image.
    # What follows the last cut, if that is only pooling and normalisation, then a linear layer.
    own_head: tuple[nn.Module, nn.Linear] | None


def find_classifier(network: nn.Module) -> tuple[str, nn.Linear] | None:
    """Return the network's last linear layer and its name: its classifier, if it has one."""
    linears = [(name, m) for name, m in network.named_modules() if isinstance(m, nn.Linear)]
    return linears[-1] if linears else None


def split_network(network: nn.Module, cuts: Sequence[str], probe: Tensor) -> Split:
    """Cut an eval-mode network after each named module. `probe` is a batch that it accepts."""
    modules = dict(network.named_modules())
    for name in cuts:
        if not name or name not in modules:
            hints = difflib.get_close_matches(name, modules) or dict(network.named_children())
            raise ValueError(f"the backbone has no module {name!r}; try {', '.join(hints)}")
    classifier = _final_linear(network, probe)
    nodes = _trace(network, [*cuts, *([classifier] if classifier else [])])
    ends = [_position(nodes, name) for name in cuts]
    if ends != sorted(ends):
        raise ValueError(f"exits must be listed in the order in which they run, got {list(cuts)}")

    parts: list[nn.Module] = []
    outputs = [probe]
    for name, start, end in zip(cuts, [0, *ends], ends, strict=False):
        later = set(nodes[end + 1 :])
        if any(later.intersection(node.users) for node in nodes[:end]):
            raise ValueError(
                f"cannot cut after {name!r}: other values bypass it; name a whole block"
            )
        parts.append(_extract(network, nodes[start : end + 1]))
        with torch.no_grad():
            outputs.append(parts[-1](outputs[-1]))
        if not isinstance(outputs[-1], Tensor) or outputs[-1].ndim not in (2, 3, 4):
            raise ValueError(
                f"{name!r} does not give one tensor of feature maps, tokens or vectors"
            )
    parameters = [id(parameter) for part in parts for parameter in part.parameters()]
    if len(set(parameters)) < len(parameters):
        raise ValueError("the backbone shares weights between the parts that these exits make")

    own_head = None
    if classifier and classifier not in cuts:
        end = _position(nodes, classifier)
        pool = _extract(network, nodes[ends[-1] : end], result=nodes[end].all_input_nodes[0])
        if all(parameter.ndim <= 1 for parameter in pool.parameters()):
            own_head = pool, modules[classifier]
    return Split(parts, outputs[1:], own_head)


def _final_linear(network: nn.Module, probe: Tensor) -> str | None:
    """Run the network, and name the linear layer whose output it returns, if there is one."""
    name, linear = find_classifier(network) or (None, nn.Identity())
    seen = []
    try:
        with linear.register_forward_hook(lambda *call: seen.append(call[2])), torch.no_grad():
            result = network(probe)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"the backbone does not take images of shape {tuple(probe.shape[1:])}; "
            f"check image_size ({error})"
        ) from error
    return name if seen and seen[-1] is result else None


class _Tracer(fx.Tracer):
    """Opens only the modules that hold a named one, so that blocks keep their own code."""

    def __init__(self, names: Sequence[str]) -> None:
        # timm lists the functions of its own that cannot be traced into.
        timm = sys.modules.get("timm.models")
        super().__init__(autowrap_functions=tuple(timm.get_notrace_functions()) if timm else ())
        self.names = [f"network.{name}" for name in names]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(name.startswith(f"{module_qualified_name}.") for name in self.names)


class _OneArgument(nn.Module):
    """Leaves a network's optional arguments at their defaults while it is traced."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> object:
        return self.network(images)


def _trace(network: nn.Module, names: Sequence[str]) -> list[fx.Node]:
    try:
        nodes = list(_Tracer(names).trace(_OneArgument(network)).nodes)
    # Code that meets a proxy where it expects a tensor can fail in any way.
    except Exception as error:
        raise ValueError(f"torch.fx cannot trace the backbone: {error}") from error
    for node in nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = str(node.target).removeprefix("network.")
    return nodes


def _position(nodes: Sequence[fx.Node], name: str) -> int:
    calls = [i for i, node in enumerate(nodes) if node.op == "call_module" and node.target == name]
    if len(calls) != 1:
        raise ValueError(
            f"an exit needs a module that runs once and holds no other exit; {name!r} is not one"
        )
    return calls[0]


def _extract(
    network: nn.Module, nodes: Sequence[fx.Node], result: fx.Node | None = None
) -> fx.GraphModule:
    """Make a module that takes the first node's value and gives `result`'s, or the last's."""
    graph = fx.Graph()
    copies = {nodes[0]: graph.placeholder("feature")}
    for node in nodes[1:]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[result or nodes[-1]])
    return fx.GraphModule(network, graph)
