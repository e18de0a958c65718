"""The `demo` command."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from gcdm_fast.cli import options
from gcdm_fast.cli.tables import by_exit_table, figures_table

if TYPE_CHECKING:
    from gcdm_fast.demo import DemoResult


def demo(
    images: Annotated[
        int | None, typer.Option(help="Use only this many images.", show_default="all")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure fusion and early exit on a small model that comes with the package."""
    with Console(stderr=True).status("Measuring"):
        from gcdm_fast.demo import run_demo

        result = run_demo(images)
    if as_json:
        typer.echo(json.dumps(asdict(result)))
        return
    console = Console(highlight=False)
    console.print(
        f"An MSDNet on {result.images:,} Fashion-MNIST test images (Zalando SE, MIT licence).\n"
        "A fused answer joins an exit's evidence with that of the exits before it.",
        _accuracy_table(result),
        f"\nEarly exit scores {result.early_exit_accuracy:.2f} for "
        f"{result.early_exit_macs / result.macs[-1]:.0%} of the MACs; the last exit alone scores "
        f"{result.plain[-1]:.2f}.\nIts thresholds were set to match that exit, on other images.",
        _speed_table(result),
        "\nThe time to fuse all the exits, and its share of PyTorch's forward pass:",
        _fusion_table(result),
        f"Timed on the CPU just now, with the {result.runtime} runtime. Threads: {result.threads}.",
        sep="\n",
    )


def _accuracy_table(result: "DemoResult") -> Table:
    return by_exit_table(
        {
            "MACs (M)": [macs / 1e6 for macs in result.macs],
            "Top-1 plain": result.plain,
            "Top-1 fused": result.fused,
            "Leaving here (%)": result.leaving,
        }
    )


def _speed_table(result: "DemoResult") -> Table:
    table = figures_table("Batch", "Way", "Images/s", "Early exit's speed-up")
    for timing in result.timings:
        table.add_row(str(timing.batch_size), "Early exit", f"{1 / timing.early_exit:,.0f}")
        rivals = {"Our engine": timing.full_depth, "Eager PyTorch": timing.pytorch}
        for name, seconds in rivals.items():
            speed_up = f"{seconds / timing.early_exit:.1f}x"
            table.add_row("", f"{name} at full depth", f"{1 / seconds:,.0f}", speed_up)
        table.add_section()
    return table


def _fusion_table(result: "DemoResult") -> Table:
    table = figures_table("Batch", "Our fuse", "The same in plain PyTorch")
    for timing in result.timings:
        cells = (
            f"{1e6 * seconds * timing.batch_size:,.1f} µs ({seconds / timing.pytorch:.3%})"
            for seconds in (timing.fusion, timing.pytorch_fusion)
        )
        table.add_row(str(timing.batch_size), *cells)
    return table
