"""Evidential fusion and the GCDM losses, as fused kernels behind autograd."""

from gcdm_fast.ops.backends import BackendStatus, backend_status
from gcdm_fast.ops.belief import Opinion, opinion
from gcdm_fast.ops.decision import Decision, decide, decide_step
from gcdm_fast.ops.fusion import Fused, fuse, fuse_step
from gcdm_fast.ops.loss import GCDMLoss, LossParts, evidential_loss, gcdm_loss, js_loss

__all__ = [
    "BackendStatus",
    "Decision",
    "Fused",
    "GCDMLoss",
    "LossParts",
    "Opinion",
    "backend_status",
    "decide",
    "decide_step",
    "evidential_loss",
    "fuse",
    "fuse_step",
    "gcdm_loss",
    "js_loss",
    "opinion",
]
