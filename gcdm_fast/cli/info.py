"""The `info` command."""

import json
import platform
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gcdm_fast import __version__
from gcdm_fast.cli import options
from gcdm_fast.errors import InputError, printable


def info(
    checkpoint: Annotated[
        Path | None, typer.Argument(help="Also show what runs each stage of this model, and why.")
    ] = None,
    policy: options.Policy = None,
    runtime: options.Runtime = "auto",
    precision: options.Precision = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Show which backends and runtimes work here, and why any does not."""
    if policy and not checkpoint:
        raise InputError("--policy goes with a checkpoint")
    import torch

    from gcdm_fast.inference.runtimes.status import runtime_status
    from gcdm_fast.models import load_model
    from gcdm_fast.ops import backend_status

    versions = {
        "gcdm_fast": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    parts = {"backends": backend_status(), "runtimes": runtime_status()}
    stages = []
    if checkpoint:
        model = load_model(checkpoint, device=options.resolve_device(device))
        stages = options.open_engine(model, policy, runtime, precision).stages
    if as_json:
        record: dict[str, Any] = {"versions": versions}
        for title, statuses in parts.items():
            record[title] = {name: status._asdict() for name, status in statuses.items()}
        typer.echo(json.dumps(record | {"stages": [stage._asdict() for stage in stages]}))
        return
    typer.echo(", ".join(f"{name} {version}" for name, version in versions.items()))
    for heading, statuses in zip(("Backend", "Runtime"), parts.values(), strict=True):
        table = Table(heading, "Works", "Details")
        for name, status in statuses.items():
            table.add_row(name, "yes" if status.available else "no", Text(status.detail))
        Console().print(table)
    if stages:
        table = Table("Stage", "Runtime", "Precision", "Why")
        for number, stage in enumerate(stages, 1):
            table.add_row(
                str(number), stage.runtime, stage.precision, Text(printable(stage.reason))
            )
        Console().print(table)
