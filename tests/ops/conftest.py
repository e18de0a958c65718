"""One `backend` fixture, which runs a test on every implementation that this machine can."""

from dataclasses import dataclass
from importlib.util import find_spec

import pytest
import torch

# Imported directly, so that a missing extension fails the suite.
from gcdm_fast.ops import backends
from gcdm_fast.ops.backends import _native
from gcdm_fast.ops.backends.loading import Loaded
from gcdm_fast.ops.backends.untried import allow_untried_kernels

HAS_GPU = torch.cuda.is_available()

HOST_KERNELS = {
    **_native.cpu_kernels(),
    # A large device gives a sample many lanes; a small one gives few, and needs the workspace.
    "simulated-large-gpu": _native.SimulatedCudaKernels(132, 227 * 1024, has_clusters=True),
    "simulated-small-gpu": _native.SimulatedCudaKernels(1, 12 * 1024, has_clusters=False),
    "simulated-gpu-tried-plans": _native.SimulatedCudaKernels(132, 227 * 1024, False, False),
}


@dataclass(frozen=True)
class Backend:
    label: str
    name: str
    device: str

    @property
    def raises_on_bad_label(self):
        return self.device == "cpu" and self.name != "triton" and "gpu" not in self.label

    @property
    def is_emulated(self):
        return self.device == "cpu" and (self.name == "triton" or "gpu" in self.label)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton")
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:numpy")


def round_in_the_interpreter(monkeypatch):
    """Triton's interpreter truncates to bfloat16, where a GPU rounds to nearest even."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast = InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, target):
        if target.scalar != tl.bfloat16:
            return cast(builder, source, target)
        rounded = torch.tensor(source.data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)


def make_backend(label, monkeypatch):
    if label in HOST_KERNELS:
        monkeypatch.setitem(backends._loaded, "cpu", Loaded(HOST_KERNELS[label], label, ("cpu",)))
        return Backend(label, "cpu", "cpu")
    if label == "cuda-tried-plans":
        allow_untried_kernels(False)
        label = "cuda"
    if label == "cuda" and not HAS_GPU:
        pytest.skip("needs a GPU")
    if label == "triton" and find_spec("triton") is None:
        pytest.skip("needs Triton")
    if label == "triton":
        round_in_the_interpreter(monkeypatch)
    return Backend(label, label, "cuda" if HAS_GPU and label in ("cuda", "triton") else "cpu")


@pytest.fixture(params=["reference", *HOST_KERNELS, "cuda", "cuda-tried-plans", "triton"])
def backend(request, monkeypatch):
    return make_backend(request.param, monkeypatch)


@pytest.fixture(params=[*HOST_KERNELS, "cuda"])
def cpp_backend(request, monkeypatch):
    """Those that read tensors in place, through raw pointers."""
    return make_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "cuda", "triton"])
def named_backend(request, monkeypatch):
    """Each kernel backend that users can name, for tests of the plumbing around them."""
    return make_backend(request.param, monkeypatch)


@pytest.fixture(params=["cuda", "triton"])
def gpu_backend(request, monkeypatch):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return make_backend(request.param, monkeypatch)
