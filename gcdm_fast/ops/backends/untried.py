"""GPU kernels and launch plans that have never run on a GPU stay off until they have.

docs/architecture.md lists them. The tests and the benchmarks switch them on.
"""

from gcdm_fast.ops.backends.loading import extension

_is_allowed = False


def allow_untried_kernels(allowed: bool = True) -> None:
    """For the whole process. Call it before making an engine or a trainer."""
    global _is_allowed
    _is_allowed = allowed
    if extension is not None and extension.cuda_architectures:
        extension.allow_untried_plans(allowed)


def allows_untried_kernels() -> bool:
    return _is_allowed
