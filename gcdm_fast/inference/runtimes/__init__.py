"""What runs a model's stages: our kernels for a `cpu` or a `gpu`, the `libraries`, or PyTorch.

`choice` picks among them.
"""

from gcdm_fast.inference.runtimes.choice import Runtimes

__all__ = ["Runtimes"]
