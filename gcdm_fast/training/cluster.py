"""The processes that train together: those that `torchrun` started, or this one alone."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from gcdm_fast.devices import preferred_device
from gcdm_fast.errors import InputError

# The others wait this long while one process downloads or saves.
_PATIENCE = timedelta(hours=1)


class Cluster:
    """Joins `torchrun`'s processes, unless the caller has already, and picks this one's device."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = torch.device(device or preferred_device())
        launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched else 0
        if self.device.type == "cuda":
            self.device = self._own_gpu(launched)
        if launched and not distributed.is_initialized():
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # Where NCCL sends objects from.
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=_PATIENCE)
            atexit.register(_leave)
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if joined else 0
        self.size = distributed.get_world_size() if joined else 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        """Add up each of these numbers over the processes."""
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(total)
        return total.tolist()

    def from_leader[T](self, work: Callable[[], T]) -> T:
        """Call `work` in the first process only. All get its result, or its error about input."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (InputError, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """The leader goes first, then one on each other machine, so that none downloads twice."""
        turn = 0 if self.leads else 1 if self.local_rank == 0 else 2
        for _ in range(turn):
            self.sum([0])
        yield
        for _ in range(2 - turn):
            self.sum([0])

    def _own_gpu(self, launched: bool) -> torch.device:
        if self.device.index is not None:
            return self.device
        if launched and self.local_rank >= torch.cuda.device_count():
            raise InputError(
                f"process {self.local_rank + 1} on this machine has no GPU of its own; "
                f"use --nproc-per-node {torch.cuda.device_count()}"
            )
        return torch.device("cuda", self.local_rank if launched else torch.cuda.current_device())


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
