import os
from importlib.util import find_spec

# Before torch loads. Otherwise each worker's idle threads spin on the cores that the others need.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Some tests import ONNX Runtime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from hypothesis import settings

from gcdm_fast.ops.backends.untried import allow_untried_kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def boolean_masks_in_the_interpreter():
    """That of Triton 3.9 spreads a scalar comparison out as integers, and refuses the mask."""
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def keeping_booleans(builder, *arguments):
        result = splat(builder, *arguments)
        is_mask = arguments[-1].data.dtype == bool
        return TensorHandle(result.data.astype(bool), result.dtype) if is_mask else result

    InterpreterBuilder.create_splat = keeping_booleans


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """The engine remembers there which runtime was fastest."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def untried_kernels():
    allow_untried_kernels()
