"""The `info` command."""

import json
import platform

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gcdm_fast import __version__
from gcdm_fast.cli import options


def info(as_json: options.AsJson = False) -> None:
    """Show which backends work here, and why any does not."""
    import torch

    from gcdm_fast.ops import backend_status

    versions = {
        "gcdm_fast": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    backends = backend_status()
    if as_json:
        statuses = {name: status._asdict() for name, status in backends.items()}
        typer.echo(json.dumps({"versions": versions, "backends": statuses}))
        return
    table = Table("Backend", "Works", "Details")
    for name, status in backends.items():
        table.add_row(name, "yes" if status.available else "no", Text(status.detail))
    typer.echo(", ".join(f"{name} {version}" for name, version in versions.items()))
    Console().print(table)
