"""Times the runtimes against each other, and remembers the winners for the next start."""

import hashlib
import json
import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from gcdm_fast import __version__
from gcdm_fast.files import write_atomically
from gcdm_fast.graph.nodes import Graph
from gcdm_fast.inference.runtimes.libraries.loading import LIBRARIES

_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 30, 0.3
# Threads spin for a while after their work, and would slow the next rival.
_PAUSE = 0.003


def race(calls: Sequence[Callable[[], object]], seconds: float = _SECONDS) -> list[float]:
    """Each call's least seconds. They take turns, so that a busy machine slows them all alike."""
    for call in calls:
        call()
    least, begun = [math.inf] * len(calls), time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - begun > seconds:
            break
        for index, call in enumerate(calls):
            if torch.get_num_threads() > 1:
                time.sleep(_PAUSE)
            start = time.perf_counter()
            call()
            least[index] = min(least[index], time.perf_counter() - start)
    return least


class Verdict:
    """Which runtimes were fastest here for this architecture. It holds no weights."""

    def __init__(self, graph: Graph, precisions: Sequence[str], instruction_set: str) -> None:
        layers = [(node.name, node.shape) for node in (*graph.nodes, *graph.outputs)]
        machine = platform.node(), instruction_set, torch.get_num_threads()
        versions = __version__, *map(_version, LIBRARIES)
        key = hashlib.sha256(repr((layers, precisions, machine, versions)).encode()).hexdigest()
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self._path = Path(home, "gcdm_fast", "runtimes", f"{key}.json")

    def recall(self) -> Any:
        """None if there is none. The caller checks whatever else it is."""
        with suppress(OSError, ValueError):
            return json.loads(self._path.read_bytes())
        return None

    def remember(self, verdict: object) -> None:
        with suppress(OSError):  # With no place to keep it, the next start only takes longer.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(verdict).encode())


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
