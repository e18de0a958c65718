"""Rows of one shape, in memory up to a limit and on disk past it."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from typing import Self

import torch
from torch import Tensor

MEMORY_LIMIT = 2**28


class RowCache:
    """For a `with` block. The first rows set the shape. Its file has no name, and so is never left
    behind."""

    def __init__(
        self, dtype: torch.dtype = torch.float32, memory_limit: int = MEMORY_LIMIT
    ) -> None:
        self.dtype, self.shape, self._count = dtype, torch.Size(), 0
        self._file = tempfile.SpooledTemporaryFile(max(memory_limit, 1))  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._count

    def append(self, rows: Tensor) -> None:
        if not len(rows):
            return
        self.shape = self.shape if self._count else rows.shape[1:]
        assert rows.shape[1:] == self.shape
        if self.dtype == torch.float16:
            rows = rows.float().clamp(torch.finfo(self.dtype).min, torch.finfo(self.dtype).max)
        self._file.seek(self._count * self._row_bytes)
        self._file.write(rows.detach().to("cpu", self.dtype).contiguous().numpy().data)
        self._count += len(rows)

    def take(self, indices: Iterable[int]) -> Tensor:
        indices, size = list(indices), self._row_bytes
        rows = torch.empty(len(indices), *self.shape, dtype=self.dtype, device="cpu")
        memory = rows.view(-1).view(torch.uint8).numpy().data
        for position, index in enumerate(indices):
            self._file.seek(index * size)
            self._file.readinto(memory[position * size : (position + 1) * size])
        return rows

    def batches(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self._count, size):
            yield self.take(range(start, min(start + size, self._count)))

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize
