"""Groups a wave's steps into launches, chooses their tiles, and shares those out among programs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from triton import cdiv, next_power_of_2

from gcdm_fast.graph.nodes import Activation
from gcdm_fast.inference.runtimes.gpu import steps
from gcdm_fast.inference.runtimes.gpu.steps import Step
from gcdm_fast.ops.backends.untried import allows_untried_kernels

_PRODUCTS = steps.CONVOLUTION.value, steps.LINEAR.value
_MOST_TAPS_TOGETHER = 9
# Past this many for each multiprocessor, a step's programs take several tiles each.
_PROGRAMS_PER_STEP = 8


class Tile(NamedTuple):
    rows: int
    columns: int
    # Of a product, in vectors; of attention, in keys; else how many taps are read together.
    depth: int
    warps: int = 4
    stages: int = 1
    registers: int | None = None


class Form(NamedTuple):
    """What the kernel is compiled for."""

    kind: int
    curve: int
    adds: bool
    tile: Tile


class Launch(NamedTuple):
    form: Form
    # The table of `Task`s.
    tasks: NDArray[np.int32]


class Target(NamedTuple):
    samples: int
    vector: int
    multiprocessors: int


PRODUCT_TILES = [
    Tile(16, 32, 16, 4, 3),
    Tile(64, 32, 4, 4, 3),
    Tile(128, 64, 4, 4, 3),
    Tile(128, 128, 8, 8, 3),
]


def launches_of(wave: Mapping[int, Step], target: Target) -> list[Launch]:
    alike: dict[object, dict[int, Step]] = defaultdict(dict)
    for index, step in wave.items():
        alike[_family(step)][index] = step
    forms = [_form(list(group.values()), target) for group in alike.values()]
    return [
        Launch(form, _share_out(group, form.tile, target))
        for form, group in zip(forms, alike.values(), strict=True)
    ]


def _family(step: Step) -> object:
    """Steps of one family can share a launch."""
    if step.kind in _PRODUCTS:
        return _PRODUCTS, _curve(step)
    if step.kind == steps.ATTENTION.value:
        return step.kind, step.in_channels, _adds(step)
    return step.kind, _taps_together(step), _curve(step)


def _curve(step: Step) -> int:
    return int(step.activation if step.activation > Activation.RELU6 else Activation.IDENTITY)


def _adds(step: Step) -> bool:
    is_attention = step.kind == steps.ATTENTION.value
    return bool((step.weights_offset if is_attention else step.other_offset) >= 0)


def _taps_together(step: Step) -> int:
    if step.kind == steps.DEPTHWISE.value:
        return int(step.kernel_width)
    has_table = step.kind in (steps.WEIGHTED_SUM.value, steps.MAXIMUM.value)
    return (
        max(n for n in range(1, _MOST_TAPS_TOGETHER + 1) if not step.taps % n) if has_table else 1
    )


def _form(group: Sequence[Step], target: Target) -> Form:
    kind = min(step.kind for step in group)
    tile = _product_tile(group, target) if kind in _PRODUCTS else _other_tile(group, target)
    return Form(kind, _curve(group[0]), any(map(_adds, group)), tile)


def _product_tile(group: Sequence[Step], target: Target) -> Tile:
    def tiles(tile: Tile) -> int:
        return sum(_row_tiles(s, tile, target) * _column_tiles(s, tile, target) for s in group)

    if tiles(PRODUCT_TILES[0]) <= 2 * target.multiprocessors:
        return PRODUCT_TILES[0]
    width = max(step.out_channels for step in group) * target.vector
    fits = [
        t for t in PRODUCT_TILES[2:] if width > t.columns / 2 and tiles(t) >= target.multiprocessors
    ]
    fits = [tile for tile in fits if tile != PRODUCT_TILES[-1] or allows_untried_kernels()]
    return fits[-1] if fits else PRODUCT_TILES[1]


def _other_tile(group: Sequence[Step], target: Target) -> Tile:
    first, vector = group[0], target.vector
    width = max(step.out_channels for step in group) * vector
    if first.kind == steps.ATTENTION.value:
        return Tile(64, max(next_power_of_2(first.in_channels * vector), 16), 8 * vector, stages=2)
    if first.kind == steps.LAYER_NORM.value:
        columns = next_power_of_2(width)
        return Tile(max(2048 // columns, 1), columns, 1, 4 if columns <= 4096 else 16)
    columns = vector * (8 if width % (8 * vector) == 0 or width > 40 * vector else 4)
    if first.kind == steps.AVERAGE.value:
        return Tile(64, columns, 1)
    vectors = target.samples * sum(step.pixels * step.out_channels for step in group)
    to_a_program = 256 if vectors > 4096 * target.multiprocessors else 128
    return Tile(to_a_program * vector // columns, columns, _taps_together(first))


def _share_out(group: Mapping[int, Step], tile: Tile, target: Target) -> NDArray[np.int32]:
    """The longest tasks come first."""
    tasks = []
    for index, step in sorted(group.items(), key=lambda item: -item[1].taps * item[1].in_channels):
        columns = np.arange(_column_tiles(step, tile, target))
        most = cdiv(_PROGRAMS_PER_STEP * target.multiprocessors, len(columns))
        programs = min(_row_tiles(step, tile, target), most)
        fields = np.broadcast_arrays(index, columns, np.arange(programs)[:, None], programs)
        tasks.append(np.stack(fields, axis=-1).reshape(-1, len(fields)))
    return np.concatenate(tasks).astype(np.int32)


def _row_tiles(step: Step, tile: Tile, target: Target) -> int:
    if step.kind == steps.AVERAGE.value:
        return target.samples
    if step.kind == steps.ATTENTION.value:
        return int(target.samples * step.pixels // step.taps * cdiv(step.taps, tile.rows))
    return int(cdiv(target.samples * step.pixels, tile.rows))


def _column_tiles(step: Step, tile: Tile, target: Target) -> int:
    if step.kind == steps.ATTENTION.value:
        return int(step.out_channels // step.in_channels)
    return int(cdiv(step.out_channels * target.vector, tile.columns))
