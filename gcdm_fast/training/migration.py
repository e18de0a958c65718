"""Going on with a run that was begun in format 1, under the defaults that it began with."""

from dataclasses import dataclass, replace
from typing import Any

from gcdm_fast import fields
from gcdm_fast.data import Preprocessing
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.models.migration import adopt_version_1_heads, config_from_version_1
from gcdm_fast.training.recipes import Recipe
from gcdm_fast.training.run_folder import SavedRun


@dataclass(frozen=True)
class EarlyRun:
    settings: dict[str, Any]
    weight_names: list[str]

    @classmethod
    def of(cls, saved: SavedRun | None) -> "EarlyRun | None":
        if saved is None or saved.identity.start is not None or not saved.position.step:
            return None
        return cls(saved.identity.settings, [name.partition(".")[2] for name in saved.tensors])

    @property
    def class_names(self) -> list[str]:
        """Numbers were sorted as text."""
        return list(self.settings["classes"]["names"])

    def restore_recipe(self, recipe: Recipe) -> Recipe:
        recipe = replace(recipe, balance=False, min_epoch_images=0)
        return replace(recipe, flip=self.settings["flip"]) if recipe.flip is None else recipe

    def restore_model(self, model: MultiExitModel) -> None:
        """Attached exits had other heads and preprocessing, and deep images a fixed range."""
        config, measured = model.config, model.preprocessing and model.preprocessing.value_range
        stored = config_from_version_1(self.settings["model settings"], self.weight_names)
        if isinstance(config, AttachedConfig) and "exits" in stored:
            kept = {name: stored[name] for name in ("image_size", "backbone", "backbone_options")}
            if config.backbone not in (None, stored["backbone"]) and stored["backbone"]:
                return
            model.config = replace(config, **kept)
            adopt_version_1_heads(model, stored)
            model.preprocessing = fields.from_mapping(Preprocessing, self.settings["preprocessing"])
        if measured and model.preprocessing:
            fixed = (0, 1) if measured[1] <= 1 else (0, 65535)
            model.preprocessing = replace(model.preprocessing, value_range=fixed)
