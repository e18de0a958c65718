"""What makes two runs the same one, so that the second may resume the first."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from gcdm_fast.data import LabelledImages
from gcdm_fast.data.split import SPLIT_KEY
from gcdm_fast.models import MultiExitModel
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.models.changes import UndescribableError
from gcdm_fast.models.reopening import changes_of
from gcdm_fast.tensor_files import checksum
from gcdm_fast.training.recipes import ORIGIN_KEY, Recipe


@dataclass(frozen=True)
class RunIdentity:
    """`start` describes the model at the first step. It is None for a run begun in format 1."""

    settings: dict[str, Any]
    start: dict[str, Any] | None

    @classmethod
    def of(
        cls, model: MultiExitModel, training: LabelledImages, recipe: Recipe, is_given: bool
    ) -> "RunIdentity":
        """`is_given` if the caller made the model, whose weights then have no name."""
        listing = hashlib.sha256()
        for index, label in enumerate(training.labels):
            listing.update(ascii((training.name(index), label)).encode())
        held_out = model.metadata[SPLIT_KEY]["digest"]
        settings = asdict(recipe) | {
            "classes": {"names": model.class_names},
            "model settings": asdict(model.config),
            "preprocessing": model.preprocessing and asdict(model.preprocessing),
            "starting weights": {ORIGIN_KEY: model.metadata.get(ORIGIN_KEY)},
            "data": {"training": listing.hexdigest(), "held out": held_out},
        }
        return cls(*json.loads(json.dumps([settings, _start_of(model) if is_given else {}])))

    def difference_from(self, saved: "RunIdentity", is_finished: bool) -> str | None:
        ours = self.settings if saved.start is not None else _cut_to(saved.settings, self.settings)
        for name in ours | saved.settings:
            if (theirs := saved.settings.get(name)) != ours.get(name):
                if isinstance(theirs, dict):
                    return f"with other {name}"
                return f"its {name} is {theirs}, not {ours.get(name)}"
        if self.start is None or saved.start is None:
            return None
        if self.start.get("layers") != saved.start.get("layers"):
            return "with other layers"
        # A restarted script draws new random weights, and should still go on with its run.
        weights = "all weights" if is_finished else "trained weights"
        is_same = self.start.get(weights) == saved.start.get(weights)
        return None if is_same else "with other starting weights"


def _start_of(model: MultiExitModel) -> dict[str, Any]:
    layers = None
    with suppress(UndescribableError):
        layers = changes_of(model)
    weights = {k: v for k, v in model.state_dict().items() if not k.startswith(_new_heads(model))}
    # A classifier is often drawn anew on top of trained layers.
    body = {name: value for name, value in weights.items() if ".head.linear." not in name}
    return {
        "layers": layers,
        "all weights": checksum(weights),
        "trained weights": None if _is_untrained(body) else checksum(body),
    }


def _new_heads(model: MultiExitModel) -> tuple[str, ...]:
    if not isinstance(model.config, AttachedConfig):
        return ()
    count = model.num_exits - model.config.keeps_classifier
    return tuple(f"stages.{index}.head." for index in range(count))


def _is_untrained(weights: Mapping[str, Tensor]) -> bool:
    variances = [value for name, value in weights.items() if name.endswith(".running_var")]
    return bool(variances) and all(bool((variance == 1).all()) for variance in variances)


def _cut_to(saved: Any, ours: Any) -> Any:
    """Ours, without the entries that format 1 did not have."""
    if not (isinstance(saved, dict) and isinstance(ours, dict)):
        return ours
    return {name: _cut_to(value, ours.get(name)) for name, value in saved.items()}
