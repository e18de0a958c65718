"""Making a module again out of captured nodes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from torch import Tensor, fx, nn

from gcdm_fast.errors import InputError
from gcdm_fast.graph.nodes import Call, ModuleCall, Node, Operand, Stored, mapped

Picker = Callable[[Any], Any]

_DROPOUTS: dict[str, type[nn.Module]] = {
    "dropout": nn.Dropout,
    "dropout1d": nn.Dropout1d,
    "dropout2d": nn.Dropout2d,
    "alpha_dropout": nn.AlphaDropout,
}


def answer_picker(output: object) -> Picker:
    """What takes the logits, or else the deepest feature, out of such an output of a network."""
    if isinstance(output, Tensor):
        return lambda tensor: tensor
    for name in ("logits", "pooler_output", "last_hidden_state"):
        if isinstance(output, Mapping) and isinstance(output.get(name), Tensor):
            return operator.itemgetter(name)
        if isinstance(getattr(output, name, None), Tensor):
            return operator.attrgetter(name)
    if isinstance(output, list | tuple) and output and all(isinstance(o, Tensor) for o in output):
        vectors = [index for index, tensor in enumerate(output) if tensor.ndim == 2]
        if len(vectors) <= 1:
            return operator.itemgetter(vectors[0] if vectors else -1)
    raise InputError(
        f"the backbone returns a {type(output).__name__}, and which part of it is its logits is "
        "not clear; wrap it in a module that returns them alone"
    )


def extract(network: nn.Module, nodes: Sequence[Node], result: Node | None = None) -> nn.Module:
    """A module that takes the first node's value and gives `result`'s, or else the last's.

    It shares the network's modules, under the names that they have there.
    """
    graph = fx.Graph()
    made = {nodes[0]: graph.placeholder("feature")}

    def argument(value: Any) -> Any:
        return graph.get_attr(_path_of(network, value)) if isinstance(value, Tensor) else value

    for node in nodes[1:]:
        if isinstance(node, Stored):
            made[node] = graph.get_attr(node.path)
            continue
        assert node.call is not None
        args, kwargs = mapped(node.call.arguments([made[one] for one in node.inputs]), argument)
        kind, target = _target(network, node, node.call)
        if kind == "call_module" and not isinstance(node, ModuleCall):
            args, kwargs = args[:1], {}
        elif target is getattr and node.call.name != "getattr":
            args = (*args, node.call.name)
        made[node] = graph.create_node(kind, target, args, kwargs)
    graph.output(made[result or nodes[-1]])
    return fx.GraphModule(network, graph)


def _target(network: nn.Module, node: Node, call: Call) -> tuple[str, Any]:
    if isinstance(node, ModuleCall):
        return "call_module", node.path
    if call.name in _DROPOUTS and not isinstance(rate := call.kwargs.get("p"), Operand | None):
        # As a function, it would stay in the mode that it was captured in.
        network.add_module(f"_{node.name}", _DROPOUTS[call.name](rate).eval())
        return "call_module", f"_{node.name}"
    own_name = call.function.__name__
    if own_name == "__get__":
        return "call_function", getattr
    if own_name.startswith("__") and hasattr(operator, own_name):
        return "call_function", getattr(operator, own_name)
    if getattr(Tensor, own_name, None) is call.function:
        return "call_method", own_name
    if call.name == "pow" and isinstance(call.args[0], Operand):  # `**` arrives in a wrapper.
        return "call_function", operator.pow
    return "call_function", call.function


def _path_of(network: nn.Module, tensor: Tensor) -> str:
    """Of a buffer or another attribute. Any other constant becomes one, named as torch.fx would."""
    for path, module in network.named_modules():
        for name, value in (*module._buffers.items(), *vars(module).items()):
            if value is tensor:
                return f"{path}.{name}".lstrip(".")
    name = next(n for i in count() if not hasattr(network, n := f"_tensor_constant{i}"))
    setattr(network, name, tensor)
    return name
