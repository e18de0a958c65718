"""From what a user names to a model and a split of the data that fit each other."""

import copy
import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gcdm_fast.data import LabelledImages, SplitRecord, hold_out, open_training_set
from gcdm_fast.data.augmentation import is_small
from gcdm_fast.data.named import NamedImages
from gcdm_fast.data.split import SPLIT_KEY
from gcdm_fast.files import StrPath
from gcdm_fast.models import MultiExitModel, attach_exits, create_model, load_model
from gcdm_fast.models.backbones import create_backbone
from gcdm_fast.models.presets import PRESETS, require_preset
from gcdm_fast.training.recipes import ORIGIN_KEY, Recipe

_BACKBONE_PREFIXES = ("timm/", "torchvision/")


def prepare(
    model: MultiExitModel | StrPath,
    data: StrPath,
    root: StrPath | None,
    classes: Sequence[str] | None,
    exits: Sequence[str] | None,
    freeze: bool,
    image_size: int | tuple[int, int] | None,
) -> tuple[MultiExitModel, LabelledImages, tuple[str, ...]]:
    """Return a model of the run's own, its training images, and the classes left out."""
    is_name = isinstance(model, str) and not Path(model).is_file()
    is_backbone = is_name and str(model).startswith(_BACKBONE_PREFIXES)
    if is_backbone and not exits:
        raise ValueError(f"{model} needs --exits, the modules to put exits after")
    if not is_backbone and (exits or freeze):
        raise ValueError("--exits and --freeze go with a backbone, such as timm/resnet18")
    if not is_backbone and not (is_name and not Path(str(model)).suffix):
        if image_size is not None:
            raise ValueError("--image-size goes with a preset or a backbone")
        return _fit_to_data(_existing(model), data, root, classes)
    if not is_backbone:
        require_preset(str(model))
    images, skipped = open_training_set(data, classes, root=root)
    if len(images.class_names) < 2:
        raise ValueError(
            f"training needs two classes or more, but got only {images.class_names[0]!r}"
        )
    if is_backbone:
        made = attach_exits(
            create_backbone(str(model), {}, pretrained=True),
            exits or (),
            class_names=images.class_names,
            freeze=freeze,
            image_size=image_size,
        )
        made.metadata[ORIGIN_KEY] = model
    else:
        made = _from_preset(str(model), images, image_size)
    return made, images, skipped


def split(
    model: MultiExitModel, images: LabelledImages, skipped: tuple[str, ...], recipe: Recipe
) -> tuple[LabelledImages, LabelledImages]:
    """Return (training, validation), and record them in the model.

    A model that was trained on these data keeps its split, since it has seen the other images.
    """
    parts = None
    if record := SplitRecord.stored_in(model.metadata):
        try:
            parts = record.partition(images)
        except ValueError as error:
            if recipe.second_phase:
                raise
            warnings.warn(f"{error}. New validation images are held out.", stacklevel=3)
    parts = parts or hold_out(images, recipe.validation_fraction, recipe.seed)
    model.metadata[SPLIT_KEY] = asdict(SplitRecord.of(parts[1], skipped))
    return parts


def settings_of(model: MultiExitModel, training: LabelledImages, recipe: Recipe) -> dict[str, Any]:
    """What makes two runs the same one."""
    listing = hashlib.sha256()
    for index, label in enumerate(training.labels):
        listing.update(ascii((training.name(index), label)).encode())
    return asdict(recipe) | {
        "classes": {"names": model.class_names},
        "model settings": asdict(model.config),
        "preprocessing": model.preprocessing and asdict(model.preprocessing),
        "starting weights": {ORIGIN_KEY: model.metadata.get(ORIGIN_KEY)},
        "data": {"training": listing.hexdigest(), "held out": model.metadata[SPLIT_KEY]["digest"]},
    }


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
        own, is_trained = copy.deepcopy(model), "training" in model.metadata
    elif isinstance(model, str | Path):
        own, is_trained = load_model(model), True
    else:
        raise TypeError(
            "model must be a MultiExitModel, or name a preset, a checkpoint or a backbone; "
            f"got {type(model).__name__}"
        )
    if is_trained:
        weights = hashlib.sha256()
        for value in own.state_dict().values():
            weights.update(value.float().cpu().numpy().tobytes())
        own.metadata[ORIGIN_KEY] = f"sha256:{weights.hexdigest()}"
    return own


def _fit_to_data(
    model: MultiExitModel, data: StrPath, root: StrPath | None, classes: Sequence[str] | None
) -> tuple[MultiExitModel, LabelledImages, tuple[str, ...]]:
    images, skipped = open_training_set(data, classes or model.class_names, root=root)
    record = SplitRecord.stored_in(model.metadata)
    unknown = sorted(set(skipped) - set(record.skipped_classes if record else ()))
    if unknown and classes is None:
        raise ValueError(
            f"{images.source} has the class {unknown[0]!r}, which the model lacks; "
            "to train without it, list the classes with --classes"
        )
    if len(images.class_names) != model.num_classes:
        raise ValueError(
            f"the model has {model.num_classes} classes, and the data {len(images.class_names)}"
        )
    model.class_names = images.class_names
    return model, images, skipped
