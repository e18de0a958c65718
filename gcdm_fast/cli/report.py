"""The `report` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gcdm_fast.cli import options
from gcdm_fast.cli.batches import tracked
from gcdm_fast.errors import printable

if TYPE_CHECKING:
    from gcdm_fast.analysis import Difference, Report
    from gcdm_fast.ops.decision import Score


def report(
    checkpoints: Annotated[
        list[Path], typer.Argument(help="One or more. The others are compared with the first.")
    ],
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The folder for index.html and report.json.")],
    validation: Annotated[
        Path | None,
        typer.Option(
            help="A folder of class folders, to fit rules and thresholds on.",
            show_default="training's split, DATA/val, or each half of the test images in turn",
        ),
    ] = None,
    ood: Annotated[
        str | None,
        typer.Option(
            help="Out-of-distribution images: any folder of them, or a named data set.",
            show_default="test images with their pixels shuffled",
        ),
    ] = None,
    score: options.Score = "margin",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    root: options.Root = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Run the paper's analyses on checkpoints, and write them up as one page."""
    from gcdm_fast.analysis import name_checkpoints, write_report

    target = options.resolve_device(device)
    models = {
        name: options.open_model(path, target, classes, mean, std)
        for name, path in name_checkpoints(checkpoints).items()
    }
    result = write_report(
        models,
        data,
        out,
        validation=validation,
        ood=ood,
        score=cast("Score", score),
        overwrite=overwrite,
        root=root,
        batch_size=batch_size,
        workers=workers,
        progress=tracked,
    )
    if as_json:
        typer.echo(result.to_json())
    else:
        Console().print(_table(result))
        typer.echo(f"Wrote {printable(str(out / 'index.html'))}, with report.json beside it")


def _table(result: "Report") -> Table:
    first = next(iter(result.models))
    leads = {pair.model: pair.fused for pair in result.comparisons if pair.baseline == first}
    table = Table(Column("Last exit of", overflow="fold"))
    for title in ("Plain", "Fused", "Gain [95%]", *(["Fused less first's"] if leads else [])):
        table.add_column(title, justify="right")
    for name, analysis in result.models.items():
        anytime = analysis.anytime
        cells = [f"{anytime.plain[-1]:.2f}", f"{anytime.fused[-1]:.2f}", _text(anytime.gain[-1])]
        cells += [_text(leads[name])] if name in leads else []
        table.add_row(*map(Text, [printable(name), *cells]))
    return table


def _text(difference: "Difference") -> str:
    return f"{difference.points:+.2f}\n[{difference.low:+.2f}, {difference.high:+.2f}]"
