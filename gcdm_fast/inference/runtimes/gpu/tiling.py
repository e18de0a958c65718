"""Chooses a wave's tile shape, and shares its tiles out among programs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gcdm_fast.inference.runtimes.gpu.kernel import CONVOLUTION, GLOBAL_SUM, PLAIN_ROWS, Step


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


TILES = [Tile(16, 32, 128, 4, 3), Tile(64, 32, 32, 4, 3), Tile(128, 64, 32, 4, 3)]
# Past this many for each multiprocessor, a step's programs take several tiles each.
_PROGRAMS_PER_STEP = 4


def choose_tile(wave: Sequence[Step], samples: int, vector: int, multiprocessors: int) -> Tile:
    def tiles(tile: Tile) -> int:
        return sum(_row_tiles(s, samples, tile) * _column_tiles(s, vector, tile) for s in wave)

    if tiles(TILES[0]) <= 2 * multiprocessors:
        return TILES[0]
    wide = max(step.out_channels for step in wave) * vector > 32
    return TILES[2] if wide and tiles(TILES[2]) >= 2 * multiprocessors else TILES[1]


def share_out(
    wave: dict[int, Step], samples: int, vector: int, tile: Tile, multiprocessors: int
) -> NDArray[np.int32]:
    """The table of `Task`s, with the longest first."""
    tasks = []
    for index, step in sorted(wave.items(), key=lambda item: -_rounds(item[1], vector, tile)):
        columns = np.arange(_column_tiles(step, vector, tile))
        most = _divide_up(_PROGRAMS_PER_STEP * multiprocessors, len(columns))
        programs = min(_row_tiles(step, samples, tile), most)
        fields = np.broadcast_arrays(index, columns, np.arange(programs)[:, None], programs)
        tasks.append(np.stack(fields, axis=-1).reshape(-1, len(fields)))
    return np.concatenate(tasks).astype(np.int32)


def _row_tiles(step: Step, samples: int, tile: Tile) -> int:
    if step.kind == GLOBAL_SUM.value:
        return samples
    return _divide_up(
        samples * step.pixels, tile.rows if step.kind == CONVOLUTION.value else PLAIN_ROWS.value
    )


def _column_tiles(step: Step, vector: int, tile: Tile) -> int:
    return _divide_up(step.out_channels * vector, tile.columns)


def _rounds(step: Step, vector: int, tile: Tile) -> int:
    """How many times a tile's loop runs."""
    if step.kind == CONVOLUTION.value:
        return _divide_up(step.taps * step.in_channels * vector, tile.depth)
    return _divide_up(step.taps, PLAIN_ROWS.value if step.kind == GLOBAL_SUM.value else 1)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
