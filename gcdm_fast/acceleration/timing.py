"""What the exits cost on this device, heads and hand-overs included."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gcdm_fast.exits.rule import ExitRule
from gcdm_fast.exits.thresholds import never
from gcdm_fast.inference.runtimes import Runtimes
from gcdm_fast.inference.runtimes.interface import Prediction
from gcdm_fast.inference.runtimes.trial import race

_SECONDS = 1.5


def seconds_by_exit(
    rivals: Sequence[Runtimes], images: Tensor, rule: ExitRule
) -> list[NDArray[np.float64]]:
    """For each rival, the seconds that an image takes up to each exit."""
    calls: list[Callable[[], Prediction]] = []
    for rival in rivals:
        runtime, prepared = rival.prepare(images)
        depths = range(1, rival.model.num_exits + 1)
        calls += [partial(runtime.run, prepared, never(depth), rule) for depth in depths]
    seconds = seconds_of(calls) / len(images)
    ends = np.cumsum([rival.model.num_exits for rival in rivals])
    # Timings are only ever too long, so a later exit's bounds an earlier one's.
    return [np.minimum.accumulate(own[::-1])[::-1] for own in np.split(seconds, ends[:-1])]


def seconds_of(calls: Sequence[Callable[[], Prediction]]) -> NDArray[np.float64]:
    def finished(call: Callable[[], Prediction]) -> None:
        call().label.cpu()

    return np.array(race([partial(finished, call) for call in calls], _SECONDS))
