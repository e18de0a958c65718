"""Making any trained classifier faster, with a promise about its answers."""

from gcdm_fast.acceleration.pipeline import accelerate
from gcdm_fast.acceleration.result import Accelerated, load_accelerated
from gcdm_fast.acceleration.summary import Summary

__all__ = ["Accelerated", "Summary", "accelerate", "load_accelerated"]
