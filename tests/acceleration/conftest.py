import numpy as np
import pytest

from gcdm_fast.acceleration import conclusion, pipeline
from gcdm_fast.inference.runtimes.trial import race
from gcdm_fast.models import count_macs


@pytest.fixture(autouse=True)
def macs_for_time():
    """What is chosen must not depend on how busy the machine is."""

    def seconds_by_exit(rivals, images, rule):
        gains = [1 if rival.precision == "float32" else 2 for rival in rivals]
        return [
            np.divide(count_macs(r.model), 1e10 * g) for r, g in zip(rivals, gains, strict=True)
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "seconds_by_exit", seconds_by_exit)
        patch.setattr(conclusion, "seconds_of", lambda calls: race(calls, 0))
        yield
