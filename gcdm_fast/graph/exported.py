"""A program from `torch.export`, as an ordinary module that our capture can read."""

import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from gcdm_fast.errors import InputError
from gcdm_fast.graph.probe import agree, probe_images


def as_module(program: Any) -> tuple[nn.Module, tuple[Any, ...]]:
    """The network, with its blocks under their old names, and the shape of its images."""
    inputs = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
    if len(inputs) != 1 or getattr(examples[0], "ndim", 0) != 4:
        raise InputError("the exported program must take one batch of images")
    if program.graph_signature.buffers_to_mutate or any(map(_trains, program.graph.nodes)):
        raise InputError("the network was exported in training mode; call eval() first")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unflattened = torch.export.unflatten(program)
    network = _rebuilt(unflattened)
    batch, *shape = examples[0].shape
    if isinstance(batch, int) and all(isinstance(side, int) for side in shape):
        _check_takes_any_batch(network, probe_images(shape, batch + 1).to(examples[0].dtype))
    return network, tuple(shape)


def _trains(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0].rstrip("_")
    position = {"batch_norm": 5, "dropout": 2}.get(name)
    return position is not None and node.args[position] is True


def _rebuilt(module: nn.Module) -> nn.Module:
    """Without the checks of its inputs, and with torch's plain functions for its operators."""
    for name, child in module.named_children():
        module.add_module(name, _rebuilt(child))
    if not isinstance(old := getattr(module, "graph", None), fx.Graph):
        return module
    graph = fx.Graph()
    outputs = graph.graph_copy(old, {})
    is_root = isinstance(module, torch.export.UnflattenedModule)
    graph.output(outputs[0] if is_root and isinstance(outputs, tuple | list) else outputs)
    for node in list(graph.nodes):
        node.type = None
        if node.op == "call_function" and isinstance(node.target, torch._ops.OpOverload):
            _use_plain_function(node)
    return fx.GraphModule(module, graph)


def _use_plain_function(node: Any) -> None:
    name = node.target.__name__.partition(".")[0]
    if name == "batch_norm":
        x, weight, bias, mean, variance, training, momentum, eps, _ = node.args
        node.target, node.args = (
            functional.batch_norm,
            (x, mean, variance, weight, bias, training, momentum, eps),
        )
    elif name == "layer_norm":
        node.target, node.args = functional.layer_norm, node.args[:5]
    elif name.startswith("dropout"):
        node.target, node.args = functional.dropout, (node.args[0], 0.0, False)
    elif name in ("hardswish_", "hardsigmoid_", "silu_"):
        node.target, node.kwargs = getattr(functional, name[:-1]), {"inplace": True}
    elif name == "sym_size":
        node.op, node.target = "call_method", "size"
    elif name in _FUNCTIONS:
        node.target = getattr(functional, name)
    elif name in _METHODS:
        node.op, node.target = "call_method", name
    elif name == "cat":
        node.target = torch.cat


_FUNCTIONS = {
    *("conv2d", "linear", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
    *("hardswish", "hardsigmoid", "hardtanh", "hardtanh_", "silu", "gelu"),
    "scaled_dot_product_attention",
}
_METHODS = {
    *("relu", "relu_", "sigmoid", "add", "add_", "mul", "mul_", "mean", "flatten", "view"),
    *("reshape", "permute", "transpose", "contiguous", "unbind", "expand"),
}


def _check_takes_any_batch(network: nn.Module, images: Tensor) -> None:
    try:
        with torch.no_grad():
            holds = agree(network(images)[:1], network(images[:1]), 1e-2)
    except RuntimeError:
        holds = False
    if not holds:
        raise InputError(
            "the exported program takes only one batch size; export it with "
            "dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)"
        )
