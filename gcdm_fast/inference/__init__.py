"""Running trained models."""

from gcdm_fast.exits.outcomes import Outcomes
from gcdm_fast.exits.policy import ExitPolicy, fingerprint, load_policy, save_policy
from gcdm_fast.inference.calibration import calibrate, choose_thresholds
from gcdm_fast.inference.copies import inference_copy
from gcdm_fast.inference.curve import BudgetPoint, budget_curve
from gcdm_fast.inference.engine import EarlyExit
from gcdm_fast.inference.evaluation import CurveEvaluation, evaluate
from gcdm_fast.inference.export import export_onnx
from gcdm_fast.inference.prediction import FilePrediction, predict_files
from gcdm_fast.inference.runtimes.interface import Prediction
from gcdm_fast.inference.tally import ClassEvaluation, Evaluation

__all__ = [
    "BudgetPoint",
    "ClassEvaluation",
    "CurveEvaluation",
    "EarlyExit",
    "Evaluation",
    "ExitPolicy",
    "FilePrediction",
    "Outcomes",
    "Prediction",
    "budget_curve",
    "calibrate",
    "choose_thresholds",
    "evaluate",
    "export_onnx",
    "fingerprint",
    "inference_copy",
    "load_policy",
    "predict_files",
    "save_policy",
]
