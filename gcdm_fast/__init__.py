"""Fast multi-exit image classifiers for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gcdm_fast.acceleration import *  # noqa: F403
    from gcdm_fast.analysis import *  # noqa: F403
    from gcdm_fast.errors import *  # noqa: F403
    from gcdm_fast.exits import *  # noqa: F403
    from gcdm_fast.inference import *  # noqa: F403
    from gcdm_fast.models import *  # noqa: F403
    from gcdm_fast.ops import *  # noqa: F403
    from gcdm_fast.training import *  # noqa: F403

__version__ = "0.1.0"

# Names load on first use, so that the command line can start without torch.
_EXPORTS = {
    "errors": ["InputError"],
    "ops": [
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
    ],
    "models": [
        "MultiExitModel",
        "as_multi_exit",
        "attach_exits",
        "cascade",
        "count_macs",
        "create_model",
        "list_models",
        "load_model",
        "save_model",
    ],
    "exits": ["ExitRule"],
    "acceleration": ["Accelerated", "accelerate", "load_accelerated"],
    "training": ["Recipe", "TrainingDiverged", "TrainingResult", "train"],
    "inference": [
        "EarlyExit",
        "ExitPolicy",
        "Prediction",
        "calibrate",
        "evaluate",
        "export_onnx",
        "load_policy",
        "predict_files",
        "save_policy",
    ],
    "analysis": ["analyse", "explain", "paired_difference", "write_report"],
}
_PACKAGE_OF = {name: package for package, names in _EXPORTS.items() for name in names}
__all__ = sorted(_PACKAGE_OF)


def __getattr__(name: str) -> Any:
    if name not in _PACKAGE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
