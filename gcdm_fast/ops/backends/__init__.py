"""Chooses the kernels for a call."""

from functools import cache
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from gcdm_fast.errors import InputError
from gcdm_fast.ops.backends.loading import Loaded, load_cpu, load_cuda, load_triton
from gcdm_fast.ops.backends.protocol import Kernels

__all__ = [
    "Backend",
    "BackendStatus",
    "Kernels",
    "backend_status",
    "require",
    "select",
    "tensor_core_problem",
    "wants_reference",
]

Backend = Literal["auto", "cpu", "cuda", "triton", "reference"]

_NAMES = get_args(Backend)
_LOADERS = {"cpu": load_cpu, "cuda": load_cuda, "triton": load_triton}
# The GPU backends load on first use, since that starts the driver or imports Triton.
_loaded = {"cpu": load_cpu()}
_HAS_CPU_KERNELS = _loaded["cpu"].kernels is not None
_FLOAT64 = torch.float64


class BackendStatus(NamedTuple):
    available: bool
    # What the backend runs on, or why it cannot.
    detail: str


def backend_status() -> dict[str, BackendStatus]:
    """Whether each backend can run here."""
    loaded = {name: _load(name) for name in _LOADERS}
    statuses = {name: BackendStatus(b.kernels is not None, b.detail) for name, b in loaded.items()}
    return statuses | {"reference": BackendStatus(True, "plain PyTorch, on any device")}


@cache
def tensor_core_problem(device: torch.device) -> str | None:
    """Why our Triton convolutions cannot run on this CUDA device, if they cannot."""
    # Older tensor cores have neither TF32 nor bfloat16.
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "our GPU convolutions need an NVIDIA GPU from Ampere on"
    kernels, detail, _ = _load("triton")
    return None if kernels else detail


def wants_reference(backend: str, logits: Tensor, extra: Tensor | None) -> bool:
    """As `select(...) is None`, from what `torch.compile` can trace: a GPU is taken to work."""
    if backend not in _NAMES:
        raise InputError(f"backend must be one of {list(_NAMES)}, got {backend!r}")
    if backend != "auto":
        return backend == "reference"
    has_kernels = logits.is_cuda or (logits.is_cpu and _HAS_CPU_KERNELS)
    return not has_kernels or _has_float64(logits, extra)


def select(backend: str, logits: Tensor, extra: Tensor | None) -> Kernels | None:
    """The kernels to run, or None for plain PyTorch. Raises if a named backend cannot run."""
    if backend == "auto":
        if _has_float64(logits, extra):
            return None
        if logits.is_cpu:
            return _loaded["cpu"].kernels
        return (_load("cuda").kernels or _load("triton").kernels) if logits.is_cuda else None
    if wants_reference(backend, logits, extra):
        return None
    kernels, detail, device_types = _load(backend)
    if kernels is None:
        problem = detail
    elif ("cuda" if logits.is_cuda else logits.device.type) not in device_types:
        problem = f"it takes {' or '.join(device_types)} tensors, and got one on {logits.device}"
    elif _has_float64(logits, extra):
        problem = 'it has no float64; use backend="auto" or "reference"'
    else:
        return kernels
    raise RuntimeError(f"backend {backend!r} cannot run: {problem}")


def require(backend: str, logits: Tensor, extra: Tensor | None) -> Kernels:
    """As `select`, for a compiled graph, in which plain PyTorch is no longer a choice."""
    kernels = select(backend, logits, extra)
    if kernels is None:
        raise RuntimeError(
            f"no kernels run {logits.dtype} on {logits.device} (see `gcdm-fast info`); "
            'use backend="reference"'
        )
    return kernels


def _has_float64(logits: Tensor, extra: Tensor | None) -> bool:
    return logits.dtype is _FLOAT64 or (extra is not None and extra.dtype is _FLOAT64)


def _load(name: str) -> Loaded:
    if name not in _loaded:
        _loaded[name] = _LOADERS[name]()
    return _loaded[name]
