"""Everything that decides how a model is trained, as data."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

from gcdm_fast import fields
from gcdm_fast.data.augmentation import is_small
from gcdm_fast.errors import InputError
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.ops.loss_options import js_options

PLAIN_LOSS = "cross-entropy"
# In a model's metadata: the trained weights that its run started from.
ORIGIN_KEY = "origin"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/training.md describes each field. The defaults suit small images, from scratch."""

    epochs: int = 100
    batch_size: int = 128
    min_epoch_images: int = 0
    balance: bool = True
    learning_rate: float = 0.2
    schedule: str = "cosine"
    warmup: float = 0.1
    milestones: tuple[float, ...] = (0.5, 0.75)
    momentum: float = 0.9
    nesterov: bool = True
    weight_decay: float = 5e-4
    decay_norms: bool = False
    precision: str = "auto"
    averaging: float = 0.0

    loss: str = "softmax"
    js_weight: float | None = None
    temperatures: tuple[float, ...] = (1.0,)
    early_exit_weight: float = 1.0
    label_smoothing: float = 0.1

    shift: int = 2
    min_crop_area: float = 1.0
    flip: bool | None = None
    erase: float = 0.0

    gradient_equilibrium: bool = False
    second_phase: bool = False
    distillation_weight: float = 0.1
    distillation_temperature: float = 1.0

    validation_fraction: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        fields.assign(
            self,
            epochs=fields.integer("epochs", self.epochs, 100_000),
            batch_size=fields.integer("batch_size", self.batch_size, 1_000_000),
            milestones=fields.numbers("milestones", self.milestones),
            temperatures=fields.numbers("temperatures", self.temperatures),
        )
        for name, choices in _CHOICES.items():
            fields.choice(name, getattr(self, name), choices)
        for name, interval in _INTERVALS.items():
            if getattr(self, name) is not None or name not in ("js_weight", "validation_fraction"):
                _check_within(name, getattr(self, name), interval)
        for milestone in self.milestones:
            _check_within("each of milestones", milestone, "(0, 1)")
        for name, kind in Recipe.__annotations__.items():
            if kind in (bool, int) and type(value := getattr(self, name)) is not kind:
                raise InputError(f"{name} must be of type {kind.__name__}, got {value!r}")
        if not isinstance(self.flip, bool | None):
            raise InputError(f"flip must be of type bool, or None, got {self.flip!r}")
        js_options(self.temperatures, False, "mean")  # Refuses them now, not at the first step.

    def learning_rate_at(self, step: int, total_steps: int) -> float:
        """The rate for a step, counted from 0."""
        warmup_steps = round(self.warmup * total_steps)
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / warmup_steps
        if self.schedule == "steps":
            passed = sum(step >= round(share * total_steps) for share in self.milestones)
            return self.learning_rate * 0.1**passed
        progress = (step - warmup_steps) / (total_steps - warmup_steps)
        return self.learning_rate * (1 + math.cos(math.pi * progress)) / 2


_CHOICES = {
    "schedule": ("cosine", "steps"),
    "precision": ("auto", "float32", "bfloat16"),
    "loss": ("softmax", "ce", "mse", PLAIN_LOSS),
}
_INTERVALS = {
    **dict.fromkeys(["learning_rate", "distillation_temperature"], "(0, inf)"),
    **dict.fromkeys(["weight_decay", "js_weight", "early_exit_weight", "seed"], "[0, inf)"),
    **dict.fromkeys(["warmup", "momentum", "averaging", "label_smoothing"], "[0, 1)"),
    **dict.fromkeys(["erase", "distillation_weight"], "[0, 1]"),
    "shift": "[0, 4096]",
    "min_epoch_images": "[0, 100000000]",
    "min_crop_area": "(0, 1]",
    "validation_fraction": "(0, 1)",
}

_LARGE_IMAGES = {"epochs": 90, "batch_size": 256, "weight_decay": 1e-4}
_LARGE_IMAGES |= {"shift": 0, "min_crop_area": 0.08}
_PAPER: dict[str, Any] = {
    "learning_rate": 0.1,
    "schedule": "steps",
    "warmup": 0.0,
    "nesterov": False,
}
_PAPER |= {"weight_decay": 1e-4, "decay_norms": True, "precision": "float32"}
_PAPER |= {"label_smoothing": 0.0, "epochs": 300, "batch_size": 64, "shift": 4}
_PAPER |= {"temperatures": (0.5, 1.0), "balance": False}
_PAPER_LARGE_IMAGES: dict[str, Any] = {"milestones": (1 / 3, 2 / 3), "loss": "ce"}
_PAPER_LARGE_IMAGES |= {"early_exit_weight": 0.9, "js_weight": 0.1}
_FINE_TUNING = {"epochs": 10, "batch_size": 64, "learning_rate": 0.01, "min_crop_area": 0.5}

# Each recipe is a list of (the case in which it applies, changes to the defaults of `Recipe`).
RECIPES: dict[str, list[tuple[str, Mapping[str, Any]]]] = {
    "default": [
        ("large images", _LARGE_IMAGES),
        ("trained weights", _FINE_TUNING),
        ("no length is given", {"min_epoch_images": 1280}),
    ],
    "paper": [
        ("always", _PAPER),
        ("large images", _LARGE_IMAGES | _PAPER_LARGE_IMAGES),
        ("at most 100 classes", {"batch_size": 64}),
    ],
}


def recipe_for(model: MultiExitModel, name: str = "default", **changes: Any) -> Recipe:
    """Return one of `RECIPES` as it applies to this model, with `changes` to any field."""
    small = is_small(model.config.image_size)
    is_trained = isinstance(model.config, AttachedConfig) or bool(
        model.metadata.keys() & {ORIGIN_KEY, "training"}
    )
    cases = {
        "always": True,
        "large images": not small,
        "at most 100 classes": model.num_classes <= 100,
        "trained weights": is_trained,
        "no length is given": "epochs" not in changes,
    }
    values: dict[str, Any] = {}
    for case, settings in RECIPES[fields.choice("recipe", name, RECIPES)]:
        values |= settings if cases[case] else {}
    if small:
        values.pop("min_crop_area", None)
    return fields.from_mapping(Recipe, values | changes)


def check_changes(recipe: str | Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Refuse a wrong recipe or change before there is a model to apply it to."""
    if isinstance(recipe, Recipe):
        return fields.from_mapping(Recipe, asdict(recipe) | dict(changes))
    fields.choice("recipe", recipe, RECIPES)
    return fields.from_mapping(Recipe, changes)


def _check_within(name: str, value: Any, interval: str) -> None:
    low, high = map(float, interval[1:-1].split(","))
    ends = [end for end, bracket in ((low, interval[0]), (high, interval[-1])) if bracket in "[]"]
    if not isinstance(value, Real) or not (low < float(value) < high or value in ends):
        raise InputError(f"{name} must be a number in {interval}, got {value!r}")
