"""The `evaluate` command."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, cast

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gcdm_fast.cli import options
from gcdm_fast.cli.batches import tracked_batches
from gcdm_fast.cli.tables import by_exit_table, figures_table
from gcdm_fast.errors import printable

if TYPE_CHECKING:
    from gcdm_fast.inference import BudgetPoint, ClassEvaluation, Evaluation
    from gcdm_fast.ops.decision import Score

_CLASSES_SHOWN = 10


def evaluate(
    checkpoint: options.Checkpoint,
    data: options.Data,
    curve: Annotated[
        bool, typer.Option("--curve", help="Also give accuracy against mean MACs, with early exit.")
    ] = False,
    score: options.Score = "margin",
    root: options.Root = None,
    as_json: options.AsJson = False,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Measure top-1 and top-5 accuracy by exit, plain and fused."""
    from gcdm_fast import inference
    from gcdm_fast.data import open_test_set
    from gcdm_fast.models import count_macs

    target = options.resolve_device(device)
    model = options.open_model(checkpoint, target, classes, mean, std)
    dataset = open_test_set(data, model, root=root)
    batches = tracked_batches("Evaluating", dataset, model, batch_size, workers)
    result = inference.evaluate(model, batches, curve=curve, score=cast("Score", score))
    macs = count_macs(model)
    if as_json:
        typer.echo(json.dumps({**asdict(result), "macs": macs}))
    else:
        typer.echo(f"{result.images:,} images from {printable(dataset.source)}, on {target}")
        Console().print(_table(result, macs))
        Console().print(_class_table(result, dataset.class_names))
        if isinstance(result, inference.CurveEvaluation):
            Console().print(_curve_table(result.plain_curve, result.fused_curve))


def _table(result: "Evaluation", macs: list[int]) -> Table:
    return by_exit_table(
        {
            "MACs (M)": [cost / 1e6 for cost in macs],
            "Top-1 plain": result.plain,
            "Top-1 fused": result.fused,
            "Top-5 plain": result.plain_top5,
            "Top-5 fused": result.fused_top5,
        }
    )


def _class_table(result: "ClassEvaluation", names: Sequence[str]) -> Table:
    mistakes = sorted(
        (n, answer, label) for label, answer, n in result.confusion if label != answer >= 0
    )
    taken_for = {label: f"{names[answer]} ({count:,})" for count, answer, label in mistakes}
    scored = sorted((r, label) for label, r in enumerate(result.recall) if r is not None)
    table = Table("Worst classes", Column("Recall", justify="right"), "Most often taken for")
    for recall, label in scored[:_CLASSES_SHOWN]:
        cells = names[label], f"{recall:.2f}", taken_for.get(label, "")
        table.add_row(*(Text(printable(cell)) for cell in cells))
    table.caption = f"Balanced top-1: {result.balanced[-1]:.2f}"
    return table


def _curve_table(plain: "list[BudgetPoint]", fused: "list[BudgetPoint]") -> Table:
    table = figures_table("Ratio", "MACs (M) plain", "Top-1 plain", "MACs (M) fused", "Top-1 fused")
    for pair in zip(plain, fused, strict=True):
        figures = [figure for point in pair for figure in (point.macs / 1e6, point.accuracy)]
        table.add_row(*(f"{figure:,.2f}" for figure in (pair[0].ratio, *figures)))
    return table
