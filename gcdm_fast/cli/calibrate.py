"""The `calibrate` command."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from rich.console import Console

from gcdm_fast.cli import options
from gcdm_fast.cli.batches import tracked_batches
from gcdm_fast.cli.tables import figures_table
from gcdm_fast.errors import InputError, printable
from gcdm_fast.files import check_writable

if TYPE_CHECKING:
    from gcdm_fast.inference import ExitPolicy
    from gcdm_fast.inference.calibration import Method, RuleRequest
    from gcdm_fast.inference.precision import Request
    from gcdm_fast.ops.decision import Score


def calibrate(
    checkpoint: options.Checkpoint,
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The policy file to write.")],
    budget: Annotated[
        float | None, typer.Option(help="Mean MACs, as a share of the full model's, such as 0.5.")
    ] = None,
    max_accuracy_drop: Annotated[
        float | None, typer.Option(help="Top-1 that may be lost: 0.005 is half a point.")
    ] = None,
    min_agreement: Annotated[
        float | None, typer.Option(help="The share that must get the full model's answer.")
    ] = None,
    confidence: Annotated[float, typer.Option(help="That the drop holds on new images.")] = 0.95,
    method: Annotated[str, typer.Option(help="geometric or search.")] = "geometric",
    rule: Annotated[
        str | None, typer.Option(help="fused, alone, fitted or auto.", show_default="by the model")
    ] = None,
    score: options.Score = "margin",
    precision: Annotated[
        str, typer.Option(help="float32, bfloat16, int8, or auto for the fastest that is accurate.")
    ] = "float32",
    all_images: Annotated[
        bool,
        typer.Option(
            "--all-images",
            help="Use DATA's validation or test split, not the images held out in training.",
        ),
    ] = False,
    overwrite: options.Overwrite = False,
    root: options.Root = None,
    as_json: options.AsJson = False,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Set exit thresholds on held-out images, for a budget or for an accuracy."""
    if [budget, max_accuracy_drop, min_agreement].count(None) != 2:
        raise InputError("give either --budget or --max-accuracy-drop, or else --min-agreement")
    check_writable(out, overwrite)
    from gcdm_fast import inference
    from gcdm_fast.data import open_calibration_set

    model = options.open_model(checkpoint, options.resolve_device(device), classes, mean, std)
    dataset = open_calibration_set(data, model, root=root, all_images=all_images)
    policy = inference.calibrate(
        model,
        tracked_batches("Calibrating", dataset, model, batch_size, workers),
        budget=budget,
        max_accuracy_drop=max_accuracy_drop,
        min_agreement=min_agreement,
        confidence=confidence,
        rule=cast("RuleRequest | None", rule),
        method=cast("Method", method),
        score=cast("Score", score),
        precision=cast("Request", precision),
    )
    inference.save_policy(policy, out)
    if as_json:
        typer.echo(json.dumps(policy.as_json()))
    else:
        _show(policy, printable(dataset.source), printable(str(out)))


def _show(policy: "ExitPolicy", source: str, out: str) -> None:
    result = policy.calibration
    assert result is not None
    table = figures_table("Exit", "Precision", "Threshold", "Leaving (%)")
    thresholds = [f"{threshold:.4g}" for threshold in policy.plan_thresholds or policy.thresholds]
    for index, row in enumerate(zip([*thresholds, ""], result.exit_shares, strict=True)):
        precision = policy.plan.precisions[index] if policy.plan else policy.precision
        table.add_row(str(index + 1), precision, row[0], f"{100 * row[1]:.1f}")
    measure = "top-1" if result.min_agreement is None else "agreement"
    typer.echo(f"{result.images:,} images from {source}")
    Console().print(table)
    typer.echo(
        f"{result.macs:.1%} of the MACs; {measure} {result.accuracy:.2%} on these images, "
        f"against {result.full_accuracy:.2%} at full depth. Wrote {out}"
    )
    if result.confidence is not None and result.exit_shares[-1] == 1:
        typer.echo("No early exit could be shown to keep that accuracy. More images would help.")
