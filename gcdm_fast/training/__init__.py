"""Training multi-exit models, on one device or many."""

from gcdm_fast.training.loop import TrainingDiverged
from gcdm_fast.training.recipes import RECIPES, Recipe, recipe_for
from gcdm_fast.training.run import TrainingResult, train
from gcdm_fast.training.run_folder import Epoch
from gcdm_fast.training.trainer import Trainer

__all__ = [
    "RECIPES",
    "Epoch",
    "Recipe",
    "Trainer",
    "TrainingDiverged",
    "TrainingResult",
    "recipe_for",
    "train",
]
