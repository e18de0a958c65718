"""The `train` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from gcdm_fast.cli import options
from gcdm_fast.cli.allocator import keep_freed_memory
from gcdm_fast.cli.tables import by_exit_table
from gcdm_fast.errors import InputError, printable

if TYPE_CHECKING:
    from gcdm_fast.training import TrainingResult


def _in_recipe(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False, rich_help_panel="Recipe")


def train(
    data: options.Data,
    model: Annotated[
        str,
        typer.Option(
            help="A preset such as msdnet_cifar_even7, a checkpoint to go on from, or a pretrained "
            "backbone such as timm/resnet18.a1_in1k."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The run's folder. The same command resumes the run.")],
    root: options.Root = None,
    classes: Annotated[
        Path | None, typer.Option(help="A file of the classes to train on, one on each line.")
    ] = None,
    image_size: Annotated[
        int | None, typer.Option(help="The side to resize images to.", show_default="the model's")
    ] = None,
    exits: Annotated[
        str | None,
        typer.Option(
            help="A backbone's modules to exit after: layer2,layer3,layer4.",
            show_default="one near each quarter",
        ),
    ] = None,
    freeze: Annotated[
        bool, typer.Option("--freeze", help="Train a backbone's exits only.")
    ] = False,
    weights: Annotated[
        Path | None, typer.Option(help="A backbone's weights.", show_default="its published ones")
    ] = None,
    new_classes: Annotated[
        bool, typer.Option("--new-classes", help="Give a trained model the data's classes.")
    ] = False,
    recipe: Annotated[
        str, _in_recipe("default or paper. The options below change it.")
    ] = "default",
    epochs: Annotated[int | None, _in_recipe("Passes over the data.")] = None,
    batch_size: Annotated[int | None, _in_recipe("Images in a step, over all processes.")] = None,
    learning_rate: Annotated[
        float | None, _in_recipe("At its peak.", "--learning-rate", "--lr")
    ] = None,
    precision: Annotated[str | None, _in_recipe("auto, float32 or bfloat16.")] = None,
    loss: Annotated[
        str | None, _in_recipe("The evidential softmax, ce or mse, or plain cross-entropy.")
    ] = None,
    js_weight: Annotated[float | None, _in_recipe("Of the JS loss; 0 leaves it out.")] = None,
    temperatures: Annotated[str | None, _in_recipe("Of the JS loss, such as 1 or 0.5,1.")] = None,
    gradient_equilibrium: Annotated[
        bool, _in_recipe("Average the exits' gradients, as IMTA does.", "--gradient-equilibrium")
    ] = False,
    second_phase: Annotated[
        bool, _in_recipe("Train IMTA's new exits on the frozen --model.", "--second-phase")
    ] = False,
    seed: Annotated[int | None, _in_recipe("Of the weights, the split and the batches.")] = None,
    settings: Annotated[
        list[str] | None, _in_recipe("Any field as NAME=JSON, such as flip=false.", "--set")
    ] = None,
    device: options.Device = None,
    workers: options.Workers = None,
    max_minutes: Annotated[
        float | None, typer.Option(help="Save and stop after about this long.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, whatever run --out holds.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a model, and keep the epoch that is best on held-out images."""
    from gcdm_fast import training
    from gcdm_fast.data import read_class_names
    from gcdm_fast.training.recipes import check_changes

    named = {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "precision": precision,
        "loss": loss,
        "js_weight": js_weight,
        "temperatures": temperatures and options.numbers("--temperatures", temperatures),
        "gradient_equilibrium": gradient_equilibrium or None,
        "second_phase": second_phase or None,
        "seed": seed,
    }
    changes = dict(map(_setting, settings or ()))
    changes |= {name: value for name, value in named.items() if value is not None}
    check_changes(recipe, changes)  # Or a name such as `out` would reach the call's own arguments.
    keep_freed_memory()
    result = training.train(
        model,
        data,
        out,
        recipe=recipe,
        root=root,
        classes=None if classes is None else read_class_names(classes),
        image_size=image_size,
        exits=None if exits is None else [name.strip() for name in exits.split(",")],
        freeze=freeze,
        weights=weights,
        new_classes=new_classes,
        device=options.resolve_device(device),
        workers=workers,
        max_minutes=max_minutes,
        overwrite=overwrite,
        **changes,
    )
    if _is_first_process():
        (_print_json if as_json else _print_table)(result)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, got {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value)
    except ValueError:
        return name.replace("-", "_"), value  # A word needs no quotes.


def _is_first_process() -> bool:
    from torch import distributed

    return not (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    )


def _print_json(result: "TrainingResult") -> None:
    summary = {
        "finished": result.finished,
        "epochs": len(result.history),
        "checkpoint": result.best and str(result.checkpoint),
        "best_epoch": result.best and result.best.epoch,
        "validation": result.best and asdict(result.best.validation),
        "test": result.test and asdict(result.test),
        "recipe": asdict(result.recipe),
    }
    typer.echo(json.dumps(summary))


def _print_table(result: "TrainingResult") -> None:
    if not result.finished:
        typer.echo(
            f"Stopped with {len(result.history)} of {result.recipe.epochs} epochs done. "
            "The same command, without --overwrite, goes on."
        )
    if result.best is None:
        return
    typer.echo(
        f"Epoch {result.best.epoch} is the best, and is in {printable(str(result.checkpoint))}"
    )
    columns: dict[str, list[float]] = {}
    for name, scores in {"Validation": result.best.validation, "Test": result.test}.items():
        if scores is not None:
            columns |= {f"{name} plain": scores.plain, f"{name} fused": scores.fused}
    Console().print(by_exit_table(columns))
