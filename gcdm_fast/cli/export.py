"""The `export` command."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from gcdm_fast.cli import options
from gcdm_fast.errors import printable


def export(
    checkpoint: options.Checkpoint,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    policy: options.Policy = None,
    as_json: options.AsJson = False,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Write the stages as ONNX, with the fusion in standard operators, and the policy."""
    from gcdm_fast.inference import export_onnx

    model = options.open_model(checkpoint, options.resolve_device("cpu"), classes, mean, std)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with Console(stderr=True).status("Exporting"):
        export_onnx(model, out, options.open_policy(model, policy))
    if as_json:
        typer.echo(json.dumps({"files": sorted(str(file) for file in out.iterdir())}))
    else:
        typer.echo(f"Wrote {model.num_exits} stages and the policy to {printable(str(out))}")
