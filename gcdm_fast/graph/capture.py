"""Records what a network does to one batch, by watching it run.

`torch.export` takes seconds where this takes one forward pass, and it loses the modules that
training needs. `torch.fx` cannot follow Hugging Face's code, and affects other threads.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gcdm_fast.graph.attention import self_attention
from gcdm_fast.graph.nodes import Call, Graph, Input, ModuleCall, Node, Operand, Stored, mapped
from gcdm_fast.graph.probe import agree, tensors_in
from gcdm_fast.graph.sizes import Followed, followed, plain

_READ_VALUES = {"bool", "int", "float", "index", "item", "tolist", "numpy", "array", "equal"}
_SHAPING = {"view", "reshape", "expand", "repeat", "arange", "zeros", "ones", "empty", "full"}
_FILLING = ("new_", "zeros_like", "ones_like", "full_like")
_OTHER_SIZE = "the backbone's code takes another branch for images of this size"


@dataclass
class Capture:
    """The graph's outputs are the tensors in `result`.

    Attributes:
        problem: What the network does that the graph would not repeat for other images.
        branches_on_batch: Whether the batch size is used for more than shaping tensors.
        asks_sizes: Whether the network asked for the size of any tensor.
    """

    graph: Graph
    result: Any
    problem: str | None
    branches_on_batch: bool
    asks_sizes: bool


def capture(
    function: Callable[[Tensor], Any],
    images: Tensor,
    watch: Callable[[str, Tensor], None] | None = None,
) -> Capture:
    """Every torch call that depends on the images. All else is a constant in their arguments.

    `watch` is shown each node's name and value.
    """
    return _Recorder(images, watch).run(function)


def capture_modules(
    function: Callable[[Tensor], Any],
    images: Tensor,
    root: nn.Module,
    is_closed: Callable[[str, nn.Module], bool],
) -> Capture:
    """The calls of `root`'s closed modules, and all that is done between them.

    Parameters and sizes are nodes too, so the graph can be trained, and takes other shapes.
    """
    recorder = _ModuleRecorder(images, root)
    with ExitStack() as hooks:
        for path, module in root.named_modules():
            if path and is_closed(path, module):
                enter = partial(recorder.enter, path)
                before = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(recorder.leave))
        return recorder.run(function)


def name_of(function: Any) -> str:
    """A property such as `shape` arrives as its getter."""
    name = str(getattr(function, "__name__", function))
    return str(function.__self__.__name__) if name == "__get__" else name.strip("_")


class _Recorder(TorchFunctionMode):
    _spells_out_attention = True

    def __init__(self, images: Tensor, watch: Callable[[str, Tensor], None] | None = None) -> None:
        super().__init__()
        self.nodes: list[Node] = [Input([], tuple(images.shape), channel_axis=1, name="images")]
        self.problem: str | None = None
        self.branches_on_batch = self.asks_sizes = self.is_paused = False
        self._images, self._watch, self._batch = images, watch, len(images)
        self._counts: Counter[str] = Counter()
        # Tensors are not held, since a large image's would fill the memory.
        self._known = WeakIdKeyDictionary({images: self.nodes[0]})
        self._outdated: set[Node] = set()
        self._length: Followed | None = None

    def run(self, function: Callable[[Tensor], Any]) -> Capture:
        if self._watch:
            self._watch("images", self._images)
        with torch.inference_mode(False), torch.no_grad(), self:
            result = function(self._images)
        outputs = [self._known.get(tensor) for tensor in tensors_in(result)]
        if None in outputs:
            self.problem = "gives a result that does not come from the images"
        graph = Graph(self.nodes, [node for node in outputs if node])
        branches = self.branches_on_batch or self._length is not None
        return Capture(graph, result, self.problem, branches, self.asks_sizes)

    def compared(self, outcome: Followed) -> None:
        self.branches_on_batch |= outcome.is_of_batch

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if self.is_paused:
            return self._pass(name, func, args, kwargs)
        if name == "multi_head_attention_forward" and self._spells_out_attention:
            expected = func(*args, **kwargs)
            with self:
                spelled_out = self_attention(args, kwargs)
            if spelled_out is not None and agree(spelled_out, expected[0], 1e-4):
                return spelled_out, None
        changes = func.__name__.endswith("_") and not func.__name__.endswith("__")
        changes = changes or name == "setitem" or kwargs.get("inplace") is True
        result = func(*mapped(args, plain), **mapped(kwargs, plain))
        if name != "setitem" and next(tensors_in(result), None) is None:
            return self._answer(name, result, args, kwargs)
        inputs: list[Node] = []
        call = Call(func, name, *mapped((self._with_length(name, args), kwargs), self._for(inputs)))
        if not inputs or self._is_constant(name):
            return result
        self._counts[name] += 1
        node = Node(inputs, (), name=f"{name}_{self._counts[name]}", call=call)
        if changes:
            self._note_change(name, args[0])
        return self._give(node, result, changes)

    def _pass(self, name: str, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _is_constant(self, name: str) -> bool:
        return name.startswith(_FILLING)

    def _for(self, inputs: list[Node]) -> Callable[[Any], Any]:
        """Turns an argument into what a `Call` keeps, and adds to `inputs`."""

        def kept(value: Any) -> Any:
            if (node := self._node_of(value)) is None:
                return plain(value)
            if node in self._outdated:
                self.problem = "changes a tensor in place, and then reads another view of it"
            inputs.append(node)
            return Operand(len(inputs) - 1)

        return kept

    def _node_of(self, value: Any) -> Node | None:
        return self._known.get(value) if isinstance(value, Tensor) else None

    def _give(self, node: Node, value: Any, is_changed: bool = False) -> Any:
        """Add the node, and one for each tensor inside its value."""
        self.nodes.append(node)
        if isinstance(value, Tensor):
            node.shape, self._known[value] = tuple(value.shape), node
            if self._watch:
                self._watch(node.name, value)
        elif isinstance(value, Mapping | list | tuple):
            pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
            items = [self._item(node, key, item) for key, item in pairs]
            return {list: items, tuple: (*items,)}.get(type(value), value)
        return value

    def _item(self, whole: Node, key: Any, value: Any) -> Any:
        call = Call(operator.getitem, "item", (Operand(0), key), {})
        node = Node([whole], (), name=f"{whole.name}.{key}", call=call)
        return value if value is None else self._give(node, value)

    def _note_change(self, name: str, tensor: Tensor) -> None:
        if name == "setitem" or tensor not in self._known:
            self.problem = "writes into a part of a tensor, or into a constant"
        base = tensor if tensor._base is None else tensor._base
        for other, node in self._known.items():
            if other is not tensor and (other is base or other._base is base):
                self._outdated.add(node)

    def _answer(self, name: str, result: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Of a question about a tensor."""
        node = self._known.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if node is None:
            return result
        if name in _READ_VALUES:
            self.problem = "reads a tensor's values in Python"
        elif name == "len":
            # Python makes its result a plain number, so it is followed only into the next call.
            self.branches_on_batch |= self._length is not None
            self._length = self._size(node, 0) if self._is_batch(node, 0) else None
        elif name in ("shape", "size") and isinstance(result, torch.Size):
            return torch.Size([self._size(node, axis) for axis in range(len(result))])
        elif name == "size":
            return self._size(node, plain((*args, *kwargs.values())[1]) % len(node.shape))
        return result

    def _is_batch(self, node: Node, axis: int) -> bool:
        return axis == 0 and node.shape[0] % self._batch == 0

    def _size(self, node: Node, axis: int) -> Any:
        is_batch, self.asks_sizes = self._is_batch(node, axis), True
        return followed(node.shape[axis], self, is_batch, Tensor.size, node, axis)

    def _with_length(self, name: str, args: Sequence[Any]) -> tuple[Any, ...]:
        length, self._length = self._length, None
        found: list[Any] = []

        def replace_first(value: Any) -> Any:
            if found or not isinstance(value, int):
                return value
            found.append(plain(value))
            return length if found == [plain(length)] else value

        if length is None:
            return tuple(args)
        replaced: tuple[Any, ...] = mapped(tuple(args), replace_first)
        is_shaping = name.removeprefix("new_") in _SHAPING and found == [plain(length)]
        self.branches_on_batch |= not is_shaping
        return replaced


class _ModuleRecorder(_Recorder):
    _spells_out_attention = False

    def __init__(self, images: Tensor, root: nn.Module) -> None:
        super().__init__(images)
        self._paths = {id(parameter): path for path, parameter in root.named_parameters()}
        self._open: list[ModuleCall | None] = []
        self._asked: dict[Any, tuple[Tensor | Node, str]] = {}

    def enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._open:
            return self._open.append(None)
        self.is_paused = True
        node = ModuleCall([], (), "", [])
        node.call = Call(module, "module", *mapped((args, kwargs), self._for(node.inputs)))
        node.path = path
        self._open.append(node)
        return mapped((args, kwargs), plain)

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if (node := self._open.pop()) is not None:
            output = self._give(node, output)
            self.is_paused = False
        return output

    def compared(self, outcome: Followed) -> None:
        super().compared(outcome)
        if not self.is_paused and not outcome.is_of_batch:
            same = self._calculation(operator.eq, outcome, outcome.plain)
            self._calculation(torch._assert, same, _OTHER_SIZE)

    def _pass(self, name: str, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if self._open and self._open[0] and isinstance(result, Tensor):
            shapes = [tuple(tensor.shape) for tensor in tensors_in([result, args, kwargs])]
            self._open[0].inside.append((name, shapes))
        return result

    def _is_constant(self, name: str) -> bool:
        return False

    def _node_of(self, value: Any) -> Node | None:
        if isinstance(value, Node):
            return value
        if isinstance(value, Followed):
            return self._calculation(value.function, *value.operands)
        if isinstance(value, torch.device | torch.dtype) and value in self._asked:
            return self._calculation(getattr, *self._asked[value])
        if isinstance(value, nn.Parameter) and id(value) in self._paths:
            self.nodes.append(Stored([], tuple(value.shape), self._paths[id(value)]))
            return self.nodes[-1]
        return super()._node_of(value)

    def _calculation(self, function: Any, *operands: Any) -> Node:
        node = Node([], ())
        node.call = Call(function, name_of(function), mapped(operands, self._for(node.inputs)), {})
        self.nodes.append(node)
        return node

    def _give(self, node: Node, value: Any, is_changed: bool = False) -> Any:
        if type(value) is int:
            self.nodes.append(node)
            return followed(value, self, False, operator.pos, node)
        # In eval mode dropout gives back its input, and in training the two will differ.
        if isinstance(value, Tensor) and value in self._known and not is_changed:
            value = value.view_as(value)
        return super()._give(node, value)

    def _note_change(self, name: str, tensor: Tensor) -> None:
        """The graph is run in the order in which it was recorded, so it repeats the change."""

    def _answer(self, name: str, result: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if name in ("device", "dtype") and (args[0] in self._known or id(args[0]) in self._paths):
            self._asked[result] = self._known.get(args[0], args[0]), name
        return super()._answer(name, result, args, kwargs)
