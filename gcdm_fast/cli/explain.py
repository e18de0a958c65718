"""The `explain` command."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gcdm_fast.cli import options
from gcdm_fast.errors import printable


def explain(
    checkpoint: options.Checkpoint,
    image: Annotated[Path, typer.Argument(help="An image file.")],
    out: Annotated[
        Path | None,
        typer.Option(help="A .png, .svg or .pdf.", show_default="IMAGE's name, then -gradcam.png"),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="The class name or label to explain.", show_default="each one's answer"),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    device: options.Device = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Draw Grad-CAM and Guided Grad-CAM for each exit and for the fused decision."""
    from gcdm_fast.analysis import write_explanation

    model = options.open_model(checkpoint, options.resolve_device(device), classes, mean, std)
    out = out or Path(f"{image.stem}-gradcam.png")
    result = write_explanation(model, image, out, target=target, overwrite=overwrite)
    if as_json:
        typer.echo(json.dumps({"figure": str(out), **result.as_json()}))
        return
    table = Table("Exit", "Class", Column("Softmax (%)", justify="right"))
    for view in (*result.exits, result.fused):
        decision = "fused" if view.exit is None else str(view.exit + 1)
        table.add_row(decision, Text(printable(view.class_name)), f"{100 * view.probability:.1f}")
    Console().print(table)
    typer.echo(f"Wrote {printable(str(out))}")
