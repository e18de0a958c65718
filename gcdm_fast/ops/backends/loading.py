"""Loads each backend, or finds out why it cannot run."""

import warnings
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

# Before the extension, which then shares torch's OpenMP runtime.
import torch

from gcdm_fast.ops.backends.protocol import Kernels


class Loaded(NamedTuple):
    kernels: Kernels | None
    # What the backend runs on, or why it cannot.
    detail: str
    device_types: tuple[str, ...] = ()


def _import_extension() -> tuple[ModuleType | None, str]:
    try:
        return import_module("gcdm_fast.ops.backends._native"), ""
    except ImportError as error:
        problem = f"the compiled extension did not load ({error}); reinstall gcdm_fast"
        warnings.warn(f"gcdm_fast: {problem}. CPU ops fall back to plain PyTorch.", stacklevel=2)
        return None, problem


extension, _extension_problem = _import_extension()


def load_cpu() -> Loaded:
    if extension is None:
        return Loaded(None, _extension_problem)
    instruction_set, kernels = next(iter(extension.cpu_kernels().items()))
    return Loaded(kernels, instruction_set, ("cpu",))


def load_cuda() -> Loaded:
    if extension is None:
        return Loaded(None, _extension_problem)
    if not extension.cuda_architectures:
        return Loaded(None, "built without CUDA; reinstall with nvcc 12 or later on PATH")
    built = f"built for {extension.cuda_architectures.replace(',', ', ')} and PTX"
    if not torch.cuda.is_available() or torch.version.hip:
        return Loaded(None, f"torch finds no NVIDIA GPU ({built})")
    if problem := extension.cuda_runtime_problem():
        return Loaded(None, f"{problem}; reinstall with an nvcc that the driver supports")
    oldest = int(extension.cuda_architectures.split(",")[0].removeprefix("sm_"))
    for device in range(torch.cuda.device_count()):
        if torch.cuda.get_device_capability(device) < divmod(oldest, 10):
            return Loaded(None, f"{torch.cuda.get_device_name(device)} is too old ({built})")
    # The public torch.cuda.current_stream takes longer than a launch does.
    return Loaded(extension.CudaKernels(torch._C._cuda_getCurrentRawStream), built, ("cuda",))


def load_triton() -> Loaded:
    try:
        import triton

        from gcdm_fast.ops.backends.triton import launchers
    except ImportError as error:
        return Loaded(None, f"Triton did not load ({error})")
    version = f"Triton {triton.__version__}"
    if triton.knobs.runtime.interpret:
        return Loaded(launchers, f"{version}, in its interpreter", ("cpu", "cuda"))
    if not torch.cuda.is_available():
        return Loaded(None, f"torch finds no GPU ({version})")
    if any(torch.cuda.get_device_capability(i) < (8, 0) for i in range(torch.cuda.device_count())):
        return Loaded(None, f"{version} needs a GPU from Ampere on")
    try:
        triton.runtime.driver.active.get_current_target()
    # Its driver is built on first use, which may fail in many ways.
    except Exception as error:
        return Loaded(None, f"{version} needs a C compiler and Python's headers ({error})")
    return Loaded(launchers, version, ("cuda",))
