"""Finding the blocks of a network that an exit can follow."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gcdm_fast.graph.capture import capture
from gcdm_fast.graph.nodes import Node
from gcdm_fast.graph.probe import probe_images
from gcdm_fast.models.macs import FlopCounter

# A module with less of the MACs is a block, and is not looked into.
_LARGEST_BLOCK = 0.1


class Place(NamedTuple):
    name: str
    # Of the network's MACs, up to it.
    share: float


def find_places(network: nn.Module, shape: Sequence[int], most: int) -> list[Place]:
    """Of an eval-mode network: evenly spread blocks whose output is all that later ones read."""
    watch = _Watch(network, shape)
    # Of those with only norms, activations and pooling between them, the last.
    places = {round(place.share, 6): place for place in watch.places_in("", network)}
    found = [place for place in places.values() if 0 < place.share < 1]
    # The last block feeds the network's own head, and so needs no other.
    found = [place for place in found if place.share < watch.last_feature]
    chosen = np.unique(np.linspace(0, len(found) - 1, min(most, len(found))).round())
    return [found[int(index)] for index in chosen]


class _Watch:
    """One pass through the network, with each module's MACs and the node that it gives."""

    def __init__(self, network: nn.Module, shape: Sequence[int]) -> None:
        self._calls: Counter[str] = Counter()
        self._starts: dict[str, int] = {}
        self._ends: dict[str, tuple[int, str | None]] = {}
        self._names = WeakIdKeyDictionary()
        probe = probe_images(shape, 1).to(next(network.parameters()))
        with ExitStack() as stack, torch.inference_mode(False):
            for path, module in network.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, path)))
            self._counter = stack.enter_context(FlopCounter())
            nodes = capture(network, probe.clone(), self._note).graph.nodes
        self._total = max(self._counter.flops, 1)
        self._features = {node.name for node in _narrows(nodes) if _has_positions(node)}
        ends = (flops for flops, name in self._ends.values() if name in self._features)
        self.last_feature = max(ends, default=0) / self._total

    def places_in(self, path: str, module: nn.Module) -> list[Place]:
        end, node = self._ends.get(path, (self._total, None))
        own = Place(path, end / self._total)
        inner = []
        if end - self._starts.get(path, 0) > _LARGEST_BLOCK * self._total:
            for name, child in module.named_children():
                inner += self.places_in(f"{path}.{name}".lstrip("."), child)
        can_cut = path and self._calls[path] == 1 and node in self._features
        if can_cut and all(place.share == own.share for place in inner):
            return [own]
        return sorted(inner, key=lambda place: list(self._ends).index(place.name))

    def _note(self, name: str, value: Tensor) -> None:
        self._names[value] = name

    def _enter(self, path: str, *_: Any) -> None:
        self._calls[path] += 1
        self._starts.setdefault(path, self._counter.flops)

    def _leave(self, path: str, _: nn.Module, __: Any, output: Any) -> None:
        feature = output[0] if isinstance(output, tuple) and output else output
        name = self._names.get(feature) if isinstance(feature, Tensor) else None
        self._ends[path] = self._counter.flops, name


def _narrows(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that nothing bypasses."""
    last_reads = {source: place for place, node in enumerate(nodes) for source in node.inputs}
    reach = accumulate((last_reads.get(node, 0) for node in nodes), max, initial=0)
    return [
        node for (place, node), far in zip(enumerate(nodes), reach, strict=False) if far <= place
    ]


def _has_positions(node: Node) -> bool:
    return (
        len(node.shape) in (3, 4) and node.shape[0] == 1 and math.prod(node.shape) > max(node.shape)
    )
