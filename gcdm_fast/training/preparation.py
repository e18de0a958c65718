"""From what a user names to a model and a split of the data that fit each other."""

import hashlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from gcdm_fast import fields
from gcdm_fast.data import LabelledImages, SplitRecord, hold_out, open_training_set
from gcdm_fast.data.augmentation import Augmentation, is_small
from gcdm_fast.data.mirroring import mirror_safe_labels
from gcdm_fast.data.named import NamedImages
from gcdm_fast.data.sources import has_any_class
from gcdm_fast.data.split import SPLIT_KEY
from gcdm_fast.data.value_range import measure_value_range
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath
from gcdm_fast.models import MultiExitModel, attach_exits, create_model, load_model
from gcdm_fast.models.changes import UndescribableError
from gcdm_fast.models.checkpoint import checked_metadata
from gcdm_fast.models.copying import copy_module
from gcdm_fast.models.presets import PRESETS, require_preset
from gcdm_fast.models.pretrained import pretrained_preprocessing
from gcdm_fast.models.relabelling import change_classes
from gcdm_fast.models.reopening import check_reopens
from gcdm_fast.models.trained import trained_backbone
from gcdm_fast.training.recipes import ORIGIN_KEY, Recipe

_BACKBONE_PREFIXES = ("timm/", "torchvision/")
_IMAGENET_CLASS = re.compile("n?[0-9]+")


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a run starts from. The fields are `train`'s arguments."""

    model: MultiExitModel | StrPath
    exits: Sequence[str] | None
    freeze: bool
    weights: StrPath | None
    image_size: int | tuple[int, int] | None
    new_classes: bool


def prepare(
    start: Start, data: StrPath, root: StrPath | None, classes: Sequence[str] | None
) -> tuple[MultiExitModel, LabelledImages, tuple[str, ...]]:
    """Return a model of the run's own, its training images, and the classes left out."""
    model, image_size = start.model, start.image_size
    is_name = isinstance(model, str) and not Path(model).is_file()
    is_backbone = is_name and str(model).startswith(_BACKBONE_PREFIXES)
    if not is_backbone and (start.exits or start.freeze or start.weights):
        raise InputError(
            "`weights`, `exits` and `freeze` go with a backbone, such as timm/resnet18"
        )
    if not is_backbone and not (is_name and not Path(str(model)).suffix):
        if image_size is not None:
            raise InputError("`image_size` goes with a preset or a backbone")
        return _fit_to_data(_existing(model), data, root, classes, start.new_classes)
    if not is_backbone:
        require_preset(str(model))
    images, skipped = open_training_set(data, classes, root=root)
    _require_two_classes(images)
    made = (
        _from_backbone(start, images)
        if is_backbone
        else _from_preset(str(model), images, image_size)
    )
    return made, images, skipped


def fit_value_range(model: MultiExitModel, images: LabelledImages) -> None:
    if model.preprocessing:
        measured = measure_value_range(images, model.preprocessing.value_range)
        model.preprocessing = replace(model.preprocessing, value_range=measured)


def check_result_opens(model: MultiExitModel, is_given: bool) -> None:
    """Whoever has the model's code can still open its weights, so they are only told how."""
    checked_metadata(model.metadata)
    try:
        check_reopens(model)
    except UndescribableError as reason:
        if not is_given:
            raise InputError(f"this run's checkpoint would not open, since {reason}") from reason
        warnings.warn(
            f"this run's checkpoints will only open with load_model(path, into=model), "
            f"since {reason}",
            stacklevel=3,
        )


def split(
    model: MultiExitModel,
    images: LabelledImages,
    skipped: tuple[str, ...],
    recipe: Recipe,
    only_unseen: bool = True,
) -> tuple[LabelledImages, LabelledImages]:
    """Return (training, validation), and record them in the model.

    A model that was trained on these data keeps its split, since it has seen the other images. If
    the data have changed, new validation images come from those that it has not seen.
    """
    parts, unseen = None, []
    if record := SplitRecord.stored_in(model.metadata):
        try:
            parts = record.partition(images)
        except InputError:
            if recipe.second_phase:
                raise
            unseen = record.unseen_in(images) if only_unseen else []
    parts = parts or hold_out(images, recipe.validation_fraction, recipe.seed, unseen)
    if record and only_unseen and not recipe.second_phase:
        parts = record.with_new_classes(images, parts[1], recipe.validation_fraction, recipe.seed)
    model.metadata[SPLIT_KEY] = asdict(SplitRecord.of(parts[1], skipped, parts[0], record))
    return parts


def augmentation_for(images: LabelledImages, recipe: Recipe) -> Augmentation:
    flip, unmirrored = recipe.flip is not False, set()
    if recipe.flip is None and not isinstance(images, NamedImages):
        safe = mirror_safe_labels(images)
        flip, unmirrored = bool(safe), set(range(len(images.class_names))) - safe
    return Augmentation(recipe.shift, recipe.min_crop_area, flip, recipe.erase, (*unmirrored,))


def _require_two_classes(images: LabelledImages) -> None:
    if len(images.class_names) < 2:
        raise InputError(
            f"training needs two classes or more, but got only {images.class_names[0]!r}"
        )


def _from_backbone(start: Start, images: LabelledImages) -> MultiExitModel:
    name, weights = str(start.model), None if start.weights is None else Path(start.weights)
    backbone = trained_backbone(name, weights, start.image_size)
    preprocessing = pretrained_preprocessing(backbone, name)
    size = fields.height_and_width(start.image_size or preprocessing.image_size)
    model = attach_exits(
        backbone,
        start.exits or None,
        class_names=images.class_names,
        freeze=start.freeze,
        preprocessing=replace(preprocessing, image_size=size),
        new_classes=start.new_classes
        or not all(map(_IMAGENET_CLASS.fullmatch, images.class_names)),
    )
    model.metadata[ORIGIN_KEY] = name if weights is None else _digest(backbone)
    return model


def _digest(network: nn.Module) -> str:
    weights = hashlib.sha256()
    for value in network.state_dict().values():
        weights.update(value.float().cpu().numpy().tobytes())
    return f"sha256:{weights.hexdigest()}"


def _from_preset(
    name: str, images: LabelledImages, image_size: int | tuple[int, int] | None
) -> MultiExitModel:
    shape: dict[str, Any] = {}
    if isinstance(images, NamedImages) and is_small(PRESETS[name].image_size):
        sample = images.read(0)
        shape = {"in_channels": len(sample.getbands()), "image_size": (sample.height, sample.width)}
    if image_size is not None:
        shape["image_size"] = image_size
    return create_model(name, class_names=images.class_names, **shape)


def _existing(model: MultiExitModel | StrPath) -> MultiExitModel:
    if isinstance(model, MultiExitModel):
        own, is_trained = copy_module(model), "training" in model.metadata
    elif isinstance(model, str | Path):
        own, is_trained = load_model(model), True
    else:
        raise TypeError(
            "model must be a MultiExitModel, or name a preset, a checkpoint or a backbone; "
            f"got {type(model).__name__}"
        )
    if is_trained:
        own.metadata[ORIGIN_KEY] = _digest(own)
    return own


def _fit_to_data(
    model: MultiExitModel,
    data: StrPath,
    root: StrPath | None,
    classes: Sequence[str] | None,
    new_classes: bool,
) -> tuple[MultiExitModel, LabelledImages, tuple[str, ...]]:
    known = model.class_names
    if new_classes or (known and not classes and not has_any_class(data, known, root=root)):
        images, skipped = open_training_set(data, classes, root=root)
        _require_two_classes(images)
        change_classes(model, images.class_names)
        return model, images, skipped
    images, skipped = open_training_set(data, classes or model.class_names, root=root)
    record = SplitRecord.stored_in(model.metadata)
    unknown = sorted(set(skipped) - set(record.skipped_classes if record else ()))
    if unknown and classes is None:
        raise InputError(
            f"{images.source} has the class {unknown[0]!r}, which the model lacks; "
            "to train without it, list the classes in `classes`, or to add it, pass `new_classes`"
        )
    if len(images.class_names) != model.num_classes:
        raise InputError(
            f"the model has {model.num_classes} classes, and the data {len(images.class_names)}; "
            "to replace its own, pass `new_classes`"
        )
    model.class_names = images.class_names
    return model, images, skipped
