"""Lets several processes prepare side by side, and then be timed one at a time."""

import fcntl
import signal
from pathlib import Path


class Turn:
    """Each holds a shared lock from its start, so no turn begins while any is still preparing."""

    def __init__(self, path: Path | None, seconds_to_prepare: int = 0) -> None:
        """A process that takes longer is ended, so that the others are still timed."""
        signal.alarm(seconds_to_prepare)
        self._file = path.open("a") if path else None
        self._taken = False
        self._lock(fcntl.LOCK_SH)

    def take(self) -> None:
        """Wait until the machine is idle, and keep it until this process ends."""
        if not self._taken:
            signal.alarm(0)
            # Not every system drops the shared lock while it waits for the other.
            self._lock(fcntl.LOCK_UN)
            self._lock(fcntl.LOCK_EX)
            self._taken = True

    def _lock(self, kind: int) -> None:
        if self._file:
            fcntl.flock(self._file, kind)
