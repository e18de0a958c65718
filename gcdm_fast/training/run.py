"""`train`: from data to a checkpoint in one call."""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gcdm_fast.data import has_test_set, open_test_set
from gcdm_fast.data.augmentation import Augmentation
from gcdm_fast.data.batches import TrainingBatches, derive_seed
from gcdm_fast.data.folders import is_number
from gcdm_fast.devices import cpu_by_default
from gcdm_fast.errors import InputError
from gcdm_fast.files import StrPath
from gcdm_fast.inference import Evaluation
from gcdm_fast.models import MultiExitModel, list_models, load_model
from gcdm_fast.models.attached import AttachedConfig
from gcdm_fast.training.cluster import Cluster
from gcdm_fast.training.display import Display
from gcdm_fast.training.frozen import VIEWS, FeatureBatches, has_fixed_features
from gcdm_fast.training.hardware import tuned_for_training
from gcdm_fast.training.identity import RunIdentity
from gcdm_fast.training.loop import Loop
from gcdm_fast.training.migration import EarlyRun
from gcdm_fast.training.preparation import (
    Start,
    augmentation_for,
    check_result_opens,
    fit_value_range,
    prepare,
    split,
)
from gcdm_fast.training.recipes import Recipe, check_changes, recipe_for
from gcdm_fast.training.run_folder import Epoch, RunFolder
from gcdm_fast.training.scoring import Scorer
from gcdm_fast.training.trainer import Trainer


@dataclass(frozen=True)
class TrainingResult:
    """What a run has reached. Under `torchrun`, every process gets the same.

    Attributes:
        model: That of the best epoch, in eval mode; or as it stands, if no epoch has ended.
        checkpoint: Where the best epoch is saved, once one has ended.
        finished: False if the time limit came first.
        test: The model's accuracy on the test set, if the run finished and the data have one.
    """

    model: MultiExitModel
    checkpoint: Path
    recipe: Recipe
    history: list[Epoch]
    best: Epoch | None
    finished: bool
    test: Evaluation | None


def train(
    model: MultiExitModel | StrPath,
    data: StrPath,
    out: StrPath,
    *,
    recipe: str | Recipe = "default",
    root: StrPath | None = None,
    classes: Sequence[str] | None = None,
    image_size: int | tuple[int, int] | None = None,
    exits: Sequence[str] | None = None,
    freeze: bool = False,
    weights: StrPath | None = None,
    new_classes: bool = False,
    device: torch.device | str | None = None,
    workers: int | None = None,
    max_minutes: float | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **changes: Any,
) -> TrainingResult:
    """Train, and leave the best epoch in `out/best.safetensors`. The same call resumes the run.

    Args:
        model: A preset, a checkpoint, a pretrained backbone such as "timm/resnet18.a1_in1k", or a
            model. A model is copied, not changed: use the one in the result.
        data: "cifar10", "cifar100", "fashion-mnist", a folder of class folders, or a table.
        recipe: "default", "paper" or a `Recipe`.
        root: Where a named data set is kept, or downloaded to.
        classes: Train on these only, in this label order.
        image_size: For a preset or a backbone, in place of its own.
        exits, freeze: For a backbone; see `attach_exits`.
        weights: A file with a backbone's weights, in place of the published ones.
        new_classes: Give a trained model the data's classes. That happens anyway if the two share
            no name.
        device: By default the GPU, if there is one.
        workers: Threads that decode images.
        max_minutes: Save and return after about this long, finished or not.
        overwrite: Start again, whatever run `out` holds.
        progress: Report on standard error.
        changes: Any field of `Recipe`, such as `epochs=15`.
    """
    if max_minutes is not None and not max_minutes > 0:
        raise InputError(f"max_minutes must be positive, got {max_minutes!r}")
    deadline = time.monotonic() + 60 * (max_minutes or math.inf)
    asked = check_changes(recipe, changes)
    if asked.second_phase and model in list_models():
        raise InputError("`second_phase` needs a trained model: give `model` its checkpoint")
    cluster, folder = Cluster(device), RunFolder(out)
    is_given = isinstance(model, MultiExitModel)
    if isinstance(model, str | Path):
        folder.check_start(Path(model))
    start = Start(
        model=model,
        exits=exits,
        freeze=freeze,
        weights=weights,
        image_size=image_size,
        new_classes=new_classes,
    )
    gpus = [cluster.device] if cluster.device.type == "cuda" else []
    with (
        Display(progress and cluster.leads) as display,
        cpu_by_default(),
        torch.random.fork_rng(gpus),
        tuned_for_training(cluster.device),
        ExitStack() as lock,
    ):
        early = None if overwrite else cluster.from_leader(lambda: EarlyRun.of(folder.read()))
        if early and classes is None and all(map(is_number, early.class_names)):
            classes = early.class_names
        torch.default_generator.manual_seed(derive_seed(asked.seed))
        with cluster.taking_turns():
            model, images, skipped = prepare(start, data, root, classes)
        fit_value_range(model, images)
        if early:
            early.restore_model(model)
        if isinstance(recipe, Recipe):
            recipe = replace(recipe, **changes)
        else:
            recipe = recipe_for(model, recipe, **changes)
        recipe = early.restore_recipe(recipe) if early else recipe
        check_result_opens(model, is_given)
        training, validation = split(model, images, skipped, recipe, only_unseen=not early)
        # Opened now, so that a mistake in it shows before the training and not after.
        has_test = has_test_set(data, root=root, classes=model.class_names)
        test_set = open_test_set(data, model, root=root) if has_test else None
        augmentation = cluster.from_leader(partial(augmentation_for, training, recipe))
        batches = TrainingBatches(
            training,
            model.preprocessing,
            augmentation,
            recipe.batch_size,
            balance=recipe.balance,
            least_images=recipe.min_epoch_images,
            seed=recipe.seed,
            share=(cluster.rank, cluster.size),
            device=cluster.device,
            workers=workers,
        )
        recipe = replace(recipe, batch_size=batches.batch_size)
        identity = RunIdentity.of(model, training, recipe, is_given)
        cluster.from_leader(lambda: lock.enter_context(folder.locked()))
        # A clash shows at once, but an old run goes only when the new one is ready to start.
        resumed = None if overwrite else cluster.from_leader(lambda: folder.resume(identity))
        batches.load()
        validate = Scorer(validation, model, cluster, workers)
        repeats_views = recipe.epochs > VIEWS and not recipe.second_phase
        trainer = Trainer(
            model.to(cluster.device).float(),
            recipe,
            distributed=cluster.size > 1,
            on_features=repeats_views and has_fixed_features(model),
        )
        inputs = FeatureBatches(batches, trainer.heads, lock) if trainer.heads else batches
        if overwrite:
            cluster.from_leader(folder.set_aside)
        display.say(
            f"{len(training):,} training and {len(validation):,} validation images of "
            f"{model.num_classes:,} classes, on {cluster.device}"
            + (f" in {cluster.size} processes" if cluster.size > 1 else "")
            + f", in {str(trainer.dtype).removeprefix('torch.')}"
            + (f"; resuming after step {resumed.position.step:,}" if resumed else "")
        )
        display.say(_choices(trainer, augmentation))
        began_as = resumed.identity if resumed else identity
        loop = Loop(trainer, inputs, validate, folder, began_as, cluster, display, deadline)
        position = loop.run(resumed)
        model = _best_model(trainer.kept, folder, cluster) if position.history else trainer.kept
        finished = len(position.history) == recipe.epochs
        test = Scorer(test_set, model, cluster, workers)(model) if finished and test_set else None
    if position.best:
        _check_frozen_classifier(model, position.best.validation)
    return TrainingResult(
        model.eval(), folder.best, recipe, position.history, position.best, finished, test
    )


def _choices(trainer: Trainer, augmentation: Augmentation) -> str:
    mirrored = augmentation.flip * (trainer.model.num_classes - len(augmentation.unmirrored))
    way = f"autograd, since {trainer.reason}" if trainer.reason else "our own faster pass"
    way = f"the frozen backbone's features of {VIEWS} views" if trainer.heads else way
    return f"Mirroring {mirrored:,} of the classes. Steps use {way}"


def _check_frozen_classifier(model: MultiExitModel, validation: Evaluation) -> None:
    config = model.config
    is_fixed = isinstance(config, AttachedConfig) and config.frozen and config.keeps_classifier
    if is_fixed and validation.plain[-1] < 150 / model.num_classes:
        warnings.warn(
            f"the backbone's own classifier, which is frozen, scores {validation.plain[-1]:.1f}%. "
            "If these are its classes, list them in its order in `classes`; if not, pass "
            "new_classes=True to attach_exits",
            stacklevel=3,
        )


def _best_model(model: MultiExitModel, folder: RunFolder, cluster: Cluster) -> MultiExitModel:
    def read() -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        load_model(folder.best, into=model)
        return {key: value.cpu() for key, value in model.state_dict().items()}, model.metadata

    weights, model.metadata = cluster.from_leader(read)
    model.load_state_dict(weights)
    return model.requires_grad_() if model.config.collaborative else model
