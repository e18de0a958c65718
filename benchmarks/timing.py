"""Times rivals in turn, so that a drifting machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from gcdm_fast.graph_capture import GraphFamily

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"

# A GPU's timings scatter far less than a shared processor's.
_TURN_SECONDS = 0.002 if ON_GPU else 0.01
_LONG_CALL = 0.3
PAUSE = 0.03

Call = Callable[[], object]


def seconds_per_call(call: Call, repeats: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def take_turns(
    rivals: Mapping[str, Call],
    rounds: int = 15,
    turn_seconds: float = _TURN_SECONDS,
    warm_up: bool = True,
    pause: float = 0.0,
) -> dict[str, float]:
    """Each rival's median seconds per call.

    A turn repeats its call for about `turn_seconds`, or without `warm_up` makes it once. A `pause`
    before it lets the last rival's threads stop spinning.
    """
    repeats = dict.fromkeys(rivals, 1)
    for name, call in rivals.items() if warm_up else ():
        if seconds_per_call(call) < _LONG_CALL:
            repeats[name] = max(1, int(turn_seconds / seconds_per_call(call, 2)))
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            if pause and torch.get_num_threads() > 1:
                time.sleep(pause)
                if repeats[name] > 1:
                    call()
            samples[name].append(seconds_per_call(call, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def graphed(call: Call, repeats: int = 1) -> Call:
    """Capture a call, `repeats` times over, in a CUDA graph, and return its replay."""
    # Autograd remembers a stream for each weight, and a capture cannot wait for the default one.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            call()
    torch.cuda.synchronize()

    def calls():
        for _ in range(repeats):
            call()

    return GraphFamily().capture(calls)[0].replay
