"""How a network differs from the stock one that its name rebuilds, in a form that JSON holds.

Changes are keyed by a module's name. Each is `{"set": {attribute: value}}`, or a new layer of
`torch.nn` as `{"type": ..., "arguments": {...}, "children": {name: layer}}`.
"""

import inspect
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import fx, nn

from gcdm_fast.errors import InputError

Changes = dict[str, dict[str, Any]]

# Attributes in which two networks may differ and still compute the same.
_INCIDENTAL = frozenset({"training", "num_classes", "inplace", "grad_checkpointing", "fused_attn"})


class UndescribableError(InputError):
    """Only its owner's code can rebuild the network."""


def first_difference(stock: nn.Module, actual: nn.Module) -> str | None:
    """Name a module that differs in more than its weights' values and its hooks, if one does."""
    return next((name for name, _, _ in _differences(stock, actual, "")), None)


def describe_changes(stock: nn.Module, actual: nn.Module) -> Changes:
    """What makes `stock` into `actual`. It is tried out on `stock`, which is changed."""
    changes: Changes = {}
    for name, old, new in _differences(stock, actual, ""):
        before, after = _settings(old), _settings(new)
        if _is_same_layer(old, new) and before.keys() == after.keys():
            changes[name] = {"set": {key: v for key, v in after.items() if v != before[key]}}
        else:
            changes[name] = _describe_layer(name, new)
    try:
        with torch.device("meta"):
            apply_changes(stock, changes)
    except InputError as error:
        raise UndescribableError(str(error)) from error
    if (remaining := first_difference(stock, actual)) is not None:
        raise UndescribableError(f"{remaining or 'it'} has settings that a checkpoint cannot hold")
    return changes


def apply_changes(network: nn.Module, changes: Mapping[str, Any]) -> None:
    for name, change in changes.items():
        try:
            if "set" in change:
                _set_attributes(network.get_submodule(name), change["set"])
            else:
                network.set_submodule(name, _make_layer(change), strict=True)
        # They may come from a file, and a layer refuses its arguments in any way.
        except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as e:
            raise InputError(f"the change to the module {name!r} cannot be made: {e}") from e


def is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _differences(
    old: nn.Module, new: nn.Module, name: str
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    is_same_layer = _is_same_layer(old, new)
    if not is_same_layer or _settings(old) != _settings(new):
        yield name, old, new
    if is_same_layer:
        for key, child in _children(new).items():
            yield from _differences(old.get_submodule(key), child, f"{name}.{key}".lstrip("."))


def _is_same_layer(old: nn.Module, new: nn.Module) -> bool:
    """But for plain settings, and for what their children are."""

    def outline(module: nn.Module) -> object:
        tensors = (*module._parameters.items(), *module._buffers.items())
        children = list(_children(module))
        return (
            module.code if isinstance(module, fx.GraphModule) else type(module),
            {key: tensor.shape for key, tensor in tensors if tensor is not None},
            children if isinstance(module, nn.Sequential) else set(children),
            {key: getattr(v, "__qualname__", "") for key, v in _functions(module).items()},
        )

    return outline(old) == outline(new)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """Not `named_children`, which lists a shared one once."""
    return {name: child for name, child in module._modules.items() if child is not None}


def _functions(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name == "forward"
        or (name[0] != "_" and isinstance(value, FunctionType | BuiltinFunctionType))
    }


def _settings(module: nn.Module) -> dict[str, Any]:
    return {
        name: _frozen(value)
        for name, value in vars(module).items()
        if name[0] != "_" and value is not None and name not in _INCIDENTAL and is_plain(value)
    }


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _describe_layer(name: str, layer: nn.Module) -> dict[str, Any]:
    kind = type(layer)
    if getattr(nn, kind.__name__, None) is not kind or not name:
        raise UndescribableError(
            f"{name or 'it'} is a changed {kind.__name__}, which is not a layer of torch.nn"
        )
    if isinstance(layer, nn.Sequential):
        children = _children(layer).items()
        described = {key: _describe_layer(f"{name}.{key}", child) for key, child in children}
        return {"type": kind.__name__, "children": described}
    known = _settings(layer) | {"bias": getattr(layer, "bias", None) is not None}
    known |= {key: None for key, value in vars(layer).items() if value is None}
    wanted = inspect.signature(kind).parameters
    return {"type": kind.__name__, "arguments": {k: v for k, v in known.items() if k in wanted}}


def _make_layer(description: Mapping[str, Any]) -> nn.Module:
    kind = getattr(nn, description["type"])
    arguments = description.get("arguments", {})
    if not issubclass(kind, nn.Module) or "device" in arguments:
        raise TypeError("it is not a layer of torch.nn")
    layer: nn.Module = kind(**{name: _frozen(value) for name, value in arguments.items()})
    for name, child in description.get("children", {}).items():
        layer.add_module(name, _make_layer(child))
    return layer


def _set_attributes(module: nn.Module, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name not in _settings(module) or not is_plain(value):
            raise AttributeError(f"it has no setting {name!r}")
        setattr(module, name, _frozen(value))
