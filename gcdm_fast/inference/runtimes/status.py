"""Which of the engine's runtimes for the CPU work here."""

from gcdm_fast.graph.nodes import UnsupportedModelError
from gcdm_fast.inference.runtimes.cpu.network import best_kernels
from gcdm_fast.inference.runtimes.libraries.loading import LIBRARIES, load
from gcdm_fast.ops.backends import BackendStatus


def runtime_status() -> dict[str, BackendStatus]:
    statuses = {}
    for name in ("native", *LIBRARIES):
        try:
            detail = _describe_kernels() if name == "native" else load(name).__version__
            statuses[name] = BackendStatus(True, detail)
        except UnsupportedModelError as error:
            statuses[name] = BackendStatus(False, str(error))
    return statuses


def _describe_kernels() -> str:
    kernels = best_kernels()
    narrow = [f"int8 with {kernels.weight_bits}-bit weights"] * kernels.has_int8
    return f"{kernels.name}: " + ", ".join(
        ["float32", *["bfloat16"] * kernels.has_bfloat16, *narrow]
    )
