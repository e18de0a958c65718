"""Runs each stage wherever it is fastest, and hands the images that stay to the next."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.graph.nodes import Convolution, Graph, Input, Node, UnsupportedModelError
from gcdm_fast.graph.schedule import handed_over, schedule
from gcdm_fast.inference.runtimes.interface import AlwaysProfiled, Prediction, Profile

Array = NDArray[np.float32]

_EVIDENCE, _SPOILED = Node([], ()), Node([], ())
_LARGEST_CHUNK = 16
# With less work in a call, starting it would take a noticeable share.
_FEWEST_MACS_PER_CALL = 10**8


class StageGraph(NamedTuple):
    """`made` is the logits, and then the features that later stages read."""

    given: list[Node]
    nodes: list[Node]
    made: list[Node]
    # All that the next stage's group holds, some of which only passes this stage by.
    passed: list[Node]

    @property
    def chunk(self) -> int:
        """Images at a time: enough to share the weights, few enough to stay in the cache."""
        layers = [node for node in self.nodes if isinstance(node, Convolution)]
        weights, macs = sum(n.weight.numel() for n in layers), sum(n.macs for n in layers)
        features = sum(math.prod(node.shape) for node in layers)
        wanted = max(2 * weights / max(features, 1), _FEWEST_MACS_PER_CALL / max(macs, 1), 1)
        return min(2 ** math.floor(math.log2(wanted)), _LARGEST_CHUNK)


class StageRunner(Protocol):
    """From the arrays of `given` to those of `made`, each contiguous, in its `handed_shape`."""

    name: str

    @property
    def bytes_held(self) -> int: ...

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]: ...


def handed_shape(node: Node) -> tuple[int, ...]:
    """Feature maps go from stage to stage channels last, as all the runtimes prefer them."""
    is_turned = node.is_map and not isinstance(node, Input)
    return tuple(node.shape[axis] for axis in (0, 2, 3, 1)) if is_turned else node.shape


def stage_graphs(graph: Graph) -> list[StageGraph]:
    stages = schedule(graph)
    held = handed_over(stages, graph.outputs)
    if any(node.shape[:1] != (1,) for nodes in held for node in nodes):
        raise UnsupportedModelError("a value that passes between the stages is not batch first")
    result = []
    for stage, logits, before, after in zip(stages, graph.outputs, held, held[1:], strict=False):
        read = {logits, *(source for node in stage for source in node.inputs)}
        own = [node for node in stage if not isinstance(node, Input)]
        made = [logits, *(node for node in after if node not in before)]
        result.append(StageGraph([node for node in before if node in read], own, made, after))
    return result


class _Group(NamedTuple):
    """Some images on their way. `values` has their features, `_EVIDENCE` and `_SPOILED`."""

    rows: NDArray[np.intp]
    values: dict[Node, Array]

    def part(self, chosen: Any) -> "_Group":
        return _Group(self.rows[chosen], {key: v[chosen] for key, v in self.values.items()})


class StagedRuntime(AlwaysProfiled):
    """A `Runtime` for one image shape. Survivors wait for each other, so that stages run full."""

    def __init__(self, stages: Sequence[StageGraph], runners: Sequence[StageRunner]) -> None:
        self._stages, self._runners = stages, runners
        self._chunks = [stage.chunk for stage in stages]
        names = {runner.name for runner in runners}
        self.name = names.pop() if len(names) == 1 else "mixed"

    @property
    def bytes_held(self) -> int:
        return sum(runner.bytes_held for runner in self._runners)

    def logits(self, images: Tensor) -> Tensor:
        shape = len(self._stages), len(images), self._stages[0].made[0].shape[1]
        logits = np.empty(shape, np.float32)

        def advance(index: int, group: _Group) -> _Group:
            logits[index, group.rows], group = self._compute(index, group)
            return group

        self._walk(images, len(self._stages), advance)
        return torch.from_numpy(logits)

    def _run(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> tuple[Prediction, Profile]:
        decider = _Decider(self, len(images), thresholds, rule)
        self._walk(images, len(thresholds) + 1, decider.advance)
        return decider.prediction(), decider.profile

    def steps(
        self, images: Tensor, thresholds: Sequence[float], rule: ExitRule
    ) -> Iterator[Prediction]:
        decider = _Decider(self, len(images), thresholds, rule)
        waiting = list(self._admitted(images))
        for index in range(len(thresholds) + 1):
            groups, waiting = waiting, []
            while groups:
                if staying := decider.advance(index, _take(groups, self._chunks[index])):
                    waiting.append(staying)
            yield decider.prediction()
            if not waiting:
                return

    def _walk(self, images: Tensor, depth: int, advance: Any) -> None:
        waiting: list[list[_Group]] = [[] for _ in range(depth + 1)]
        for group in self._admitted(images):
            waiting[0].append(group)
            is_last = group.rows[-1] == len(images) - 1
            for index in range(depth):
                queue, chunk = waiting[index], self._chunks[index]
                while queue and (is_last or sum(len(one.rows) for one in queue) >= chunk):
                    if (staying := advance(index, _take(queue, chunk))) and index + 1 < depth:
                        waiting[index + 1].append(staying)

    def _admitted(self, images: Tensor) -> Iterator[_Group]:
        arrays, chunk, (image,) = images.numpy(), self._chunks[0], self._stages[0].given
        for start in range(0, len(arrays), chunk):
            part = np.ascontiguousarray(arrays[start : start + chunk])
            yield _Group(
                np.arange(start, start + len(part)), {image: part, _SPOILED: _spoilage(part)}
            )

    def _compute(self, index: int, group: _Group) -> tuple[Array, _Group]:
        stage, values = self._stages[index], group.values
        made = self._runners[index]([values[node] for node in stage.given])
        values = values | dict(zip(stage.made, made, strict=True))
        kept = {key: values[key] for key in (*stage.passed, _SPOILED)}
        return made[0] + kept[_SPOILED], _Group(group.rows, kept)


def _spoilage(images: Array) -> Array:
    """NaN for an image that is not finite, and else 0. The libraries may turn NaN into numbers."""
    rows = images.reshape(len(images), 1, -1)
    with np.errstate(all="ignore"):
        return (rows @ rows.transpose(0, 2, 1))[:, 0] * 0


class _Decider:
    def __init__(
        self, runtime: StagedRuntime, count: int, thresholds: Sequence[float], rule: ExitRule
    ) -> None:
        self._runtime, self._thresholds = runtime, thresholds
        self._rule = rule
        self._fields = [np.empty(count, t) for t in (np.int64, np.float32, np.float32, np.int64)]
        self.profile = Profile([0] * len(runtime._stages))

    def advance(self, index: int, group: _Group) -> _Group | None:
        """Run a stage, note its answers, and give the images that stay."""
        earlier = torch.from_numpy(group.values[_EVIDENCE]) if index else None
        logits, group = self._runtime._compute(index, group)
        start = time.perf_counter()
        evidence, decision = self._rule.step(index, earlier, torch.from_numpy(logits))
        answers: list[Any] = [*(field.numpy() for field in decision), index]
        for field, values in zip(self._fields, answers, strict=True):
            field[group.rows] = values
        group.values[_EVIDENCE] = evidence.numpy()
        self.profile.images_by_stage[index] += len(group.rows)
        staying: _Group | None = None
        if index < len(self._thresholds):
            leaves = self._rule.leaves(answers[1], self._thresholds[index])
            count = np.count_nonzero(leaves)
            staying = None if count == len(leaves) else group.part(~leaves) if count else group
        self.profile.decision_seconds += time.perf_counter() - start
        return staying

    def prediction(self) -> Prediction:
        return Prediction(*map(torch.from_numpy, self._fields))


def _take(queue: list[_Group], count: int) -> _Group:
    """Remove up to `count` images. They are copied only if they come from several groups."""
    taken = []
    while queue and count:
        group = queue.pop()
        if len(group.rows) > count:
            queue.append(group.part(slice(count, None)))
            group = group.part(slice(count))
        taken.append(group)
        count -= len(group.rows)
    if len(taken) == 1:
        return taken[0]
    values = {key: np.concatenate([one.values[key] for one in taken]) for key in taken[0].values}
    return _Group(np.concatenate([one.rows for one in taken]), values)
