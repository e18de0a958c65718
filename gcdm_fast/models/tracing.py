"""Tracing a network with torch.fx, down to named modules and no further."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional

from gcdm_fast.errors import InputError

Picker = Callable[[Any], Any]

_DROPOUTS: dict[Any, type[nn.Module]] = {
    functional.dropout: nn.Dropout,
    functional.dropout1d: nn.Dropout1d,
    functional.dropout2d: nn.Dropout2d,
    functional.alpha_dropout: nn.AlphaDropout,
}


def answer_picker(output: object) -> Picker:
    """What takes the logits, or else the deepest feature, out of such an output of a network."""
    if isinstance(output, Tensor):
        return lambda tensor: tensor
    for name in ("logits", "pooler_output", "last_hidden_state"):
        if isinstance(getattr(output, name, None), Tensor):
            return operator.attrgetter(name)
        if isinstance(output, Mapping) and isinstance(output.get(name), Tensor):
            return operator.itemgetter(name)
    if isinstance(output, list | tuple) and output and all(isinstance(o, Tensor) for o in output):
        vectors = [index for index, tensor in enumerate(output) if tensor.ndim == 2]
        if len(vectors) <= 1:
            return operator.itemgetter(vectors[0] if vectors else -1)
    raise InputError(
        f"the backbone returns a {type(output).__name__}, and which part of it is its logits is "
        "not clear; wrap it in a module that returns them alone"
    )


def trace(network: nn.Module, names: Sequence[str], pick: Picker) -> list[fx.Node]:
    """The nodes of an eval-mode network, from its input to its answer, which comes last."""
    root = _OneArgument(network, pick)
    try:
        graph = _Tracer(names).trace(root)
    # Code that meets a proxy where it expects a tensor can fail in any way.
    except Exception as error:
        raise InputError(f"torch.fx cannot trace the backbone: {error}") from error
    *nodes, output = graph.nodes
    for node in nodes:
        if node.op == "get_attr" and not str(node.target).startswith("network."):
            setattr(network, str(node.target), getattr(root, str(node.target)))  # A constant.
        elif node.op in ("call_module", "get_attr"):
            node.target = str(node.target).removeprefix("network.")
        elif node.target in _DROPOUTS and isinstance(rate := node.kwargs.get("p"), int | float):
            # As a function, it would stay in the mode that it was traced in.
            network.add_module(f"_{node.name}", _DROPOUTS[node.target](rate).eval())
            node.op, node.target, node.kwargs = "call_module", f"_{node.name}", {}
    return nodes[: nodes.index(output.all_input_nodes[0]) + 1]


def extract(
    network: nn.Module, nodes: Sequence[fx.Node], result: fx.Node | None = None
) -> fx.GraphModule:
    """Make a module that takes the first node's value and gives `result`'s, or the last's."""
    graph = fx.Graph()
    copies = {nodes[0]: graph.placeholder("feature")}
    for node in nodes[1:]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[result or nodes[-1]])
    return fx.GraphModule(network, graph)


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

    def __init__(self, network: nn.Module, pick: Picker) -> None:
        super().__init__()
        self.network, self.pick = network, pick

    def forward(self, images: Tensor) -> object:
        return self.pick(self.network(images))
