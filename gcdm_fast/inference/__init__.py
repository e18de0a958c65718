"""Running trained models."""

from gcdm_fast.inference.evaluation import Evaluation, evaluate
from gcdm_fast.inference.folding import inference_copy

__all__ = ["Evaluation", "evaluate", "inference_copy"]
