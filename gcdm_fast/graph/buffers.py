"""Gives each feature a place, so that concatenation copies nothing and memory is reused."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gcdm_fast.graph.nodes import Concatenation, Graph, Input, Node, Pointwise, Slice

_WIDEST_UNPADDED = 16


class Place(NamedTuple):
    kept: bool
    offset: int
    pixel_stride: int


class Layout(NamedTuple):
    places: dict[Node, Place]
    scratch_size: int
    kept_size: int


@dataclass(eq=False)
class _Buffer:
    pixel_stride: int
    size: int
    # (stage, step), of the first write and of the last read.
    first: tuple[int, int] | None = None
    last: tuple[int, int] = (0, 0)
    offset: int = 0

    @property
    def kept(self) -> bool:
        return self.first is not None and self.first[0] != self.last[0]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def copy_shared_parts(graph: Graph) -> Graph:
    """Add a copy wherever a concatenation's part cannot itself be written into it."""
    taken: set[Node] = set()

    def with_copies(_: Node, node: Node) -> Node:
        for index, part in enumerate(node.inputs if isinstance(node, Concatenation) else ()):
            if part in taken or isinstance(part, Slice | Input):
                node.inputs[index] = part.as_a(Pointwise, [part])
            taken.add(part)
        return node

    return graph.rewritten(with_copies)


def homes(nodes: list[Node]) -> dict[Node, tuple[Node, int]]:
    """The node whose buffer each lies in, and its first channel there.

    The last concatenation of a chain holds all before it.
    """
    found: dict[Node, tuple[Node, int]] = {}
    for node in reversed(nodes):
        if not isinstance(node, Slice):
            owner, channel = found.setdefault(node, (node, 0))
        for part in node.inputs if isinstance(node, Concatenation) else ():
            found[part] = owner, channel
            channel += part.channels
    for node in nodes:
        if isinstance(node, Slice):
            owner, channel = found[node.inputs[0]]
            found[node] = owner, channel + node.first
    return found


def lay_out(
    stages: Iterable[list[list[Node]]],
    exits: list[Node],
    line: int,
    element_size: Callable[[Node], int] = lambda _: 1,
    reserved: int = 0,
) -> Layout:
    """Place each stage's waves of nodes, after the first `reserved` units of kept memory.

    The nodes of a wave may run at once. Buffers start at multiples of `line`.
    """
    stages = list(stages)
    home = homes([node for waves in stages for wave in waves for node in wave])
    buffers = {}
    for owner in dict.fromkeys(owner for owner, _ in home.values()):
        padded = round_up(owner.channels, _WIDEST_UNPADDED)
        stride = (owner.channels if padded == _WIDEST_UNPADDED else padded) * element_size(owner)
        buffers[owner] = _Buffer(stride, round_up(stride * owner.pixels, line))
    for stage_index, (waves, logits) in enumerate(zip(stages, exits, strict=True)):
        uses = [[used for node in wave for used in (node, *node.inputs)] for wave in waves]
        for step, used in enumerate([*uses, [logits]]):
            for node in used:
                buffer = buffers[home[node][0]]
                buffer.last = (stage_index, step)
                buffer.first = buffer.first or buffer.last
    scratch_size = _pack([buffer for buffer in buffers.values() if not buffer.kept], 0)
    kept_size = _pack([b for b in buffers.values() if b.kept], round_up(reserved, line))
    places = {}
    for node, (owner, channel) in home.items():
        buffer = buffers[owner]
        offset = buffer.offset + channel * element_size(owner)
        places[node] = Place(buffer.kept, offset, buffer.pixel_stride)
    return Layout(places, scratch_size, kept_size)


def _pack(buffers: list[_Buffer], start: int) -> int:
    """Put each buffer in the lowest gap that is free for its life; return the size used."""
    live: list[_Buffer] = []
    end = start
    for buffer in sorted(buffers, key=lambda buffer: buffer.first or ()):
        live = [other for other in live if other.last >= (buffer.first or ())]
        buffer.offset = start
        for other in sorted(live, key=lambda other: other.offset):
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = other.offset + other.size
        live.append(buffer)
        end = max(end, buffer.offset + buffer.size)
    return end
