"""Multi-exit models: making, measuring, saving and loading them."""

from gcdm_fast.models.attached import attach_exits
from gcdm_fast.models.cascades import cascade
from gcdm_fast.models.checkpoint import load_model, save_model
from gcdm_fast.models.macs import count_macs
from gcdm_fast.models.presets import create_model, list_models
from gcdm_fast.models.staged import (
    CollaborativeStage,
    Features,
    Head,
    ModelConfig,
    MultiExitModel,
    Stage,
    with_collaboration,
)
from gcdm_fast.models.wrapping import as_multi_exit

__all__ = [
    "CollaborativeStage",
    "Features",
    "Head",
    "ModelConfig",
    "MultiExitModel",
    "Stage",
    "as_multi_exit",
    "attach_exits",
    "cascade",
    "count_macs",
    "create_model",
    "list_models",
    "load_model",
    "save_model",
    "with_collaboration",
]
