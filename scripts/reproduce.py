#!/usr/bin/env python3
"""Train the paper's CIFAR-100 experiments, and report on them. The same command resumes."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import gcdm_fast as gf
from gcdm_fast.analysis import Report
from gcdm_fast.analysis.plots import plot_models

GCDM = {"loss": "softmax", "temperatures": (0.5, 1.0)}
PLAIN = {"loss": "cross-entropy"}
EQUILIBRIUM = {"gradient_equilibrium": True}

# Each run starts from a family's preset or from an earlier run, with these changes to the recipe.
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "msdnet-ce": ("msdnet", PLAIN),
    "msdnet-gcdm": ("msdnet", GCDM),
    "ranet-ce": ("ranet", PLAIN),
    "ranet-gcdm": ("ranet", GCDM),
    "msdnet-ce-ge": ("msdnet", PLAIN | EQUILIBRIUM),
    "msdnet-imta": ("msdnet-ce-ge", PLAIN | {"second_phase": True}),
    "msdnet-gcdm-ge": ("msdnet", GCDM | EQUILIBRIUM),
    "msdnet-gcdm-one-temperature": ("msdnet", GCDM | {"temperatures": (1.0,)}),
}

SCHEDULES: dict[str, dict[str, dict[str, Any]]] = {
    "short": {
        "msdnet": {"model": "msdnet_cifar_tiny", "epochs": 12},
        "ranet": {"model": "ranet_c1_lg", "epochs": 5},
        "second phase": {"epochs": 3},
    },
    "full": {
        "msdnet": {"model": "msdnet_cifar_lg7", "recipe": "paper"},
        "ranet": {"model": "ranet_c3_lg", "recipe": "paper"},
        "second phase": {"epochs": 30},
    },
}

# Each is that the first (run, fusion rule) beats the second.
CLAIMS = {
    **{
        f"{family}: {claim}": ((f"{family}-{run}", rule), (f"{family}-{rival}", "plain"))
        for family in ("msdnet", "ranet")
        for claim, run, rule, rival in [
            ("GCDM beats the plain network", "gcdm", "cdm", "ce"),
            ("fusion alone helps", "ce", "cdm", "ce"),
            ("the loss alone helps", "gcdm", "plain", "ce"),
            ("fusion helps after the loss", "gcdm", "cdm", "gcdm"),
        ]
    },
    "two temperatures beat one": (("msdnet-gcdm", "cdm"), ("msdnet-gcdm-one-temperature", "cdm")),
    "GE helps GCDM": (("msdnet-gcdm-ge", "cdm"), ("msdnet-gcdm", "cdm")),
    "IMTA beats GE": (("msdnet-imta", "plain"), ("msdnet-ce-ge", "plain")),
    "GE with GCDM beats IMTA": (("msdnet-gcdm-ge", "cdm"), ("msdnet-imta", "plain")),
    "GE with GCDM beats fused IMTA": (("msdnet-gcdm-ge", "cdm"), ("msdnet-imta", "cdm")),
}

Schedule = Enum("Schedule", {name: name for name in SCHEDULES})
Run = Enum("Run", {name: name for name in RUNS})


def train(name: str, data: str, out: Path, schedule: str) -> Path:
    start, changes = RUNS[name]
    if start in RUNS:
        settings = {"model": train(start, data, out, schedule)}
        settings |= SCHEDULES[schedule]["second phase"]
    else:
        settings = SCHEDULES[schedule][start]
    typer.echo(f"== {name}", err=True)
    return gf.train(data=data, out=out / name, flip=True, **settings, **changes).checkpoint


def claims(report: Report) -> Table:
    table = Table(
        "Claim", "Points", "95% interval", "Verdict", title="Last exit; mean of the exits"
    )
    for claim, sides in CLAIMS.items():
        hits, baseline = (report.models[run].hits[rule] for run, rule in sides)
        last = gf.paired_difference(hits[-1], baseline[-1])
        points = f"{last.points:+.2f}; {100 * (hits.mean() - baseline.mean()):+.2f}"
        table.add_row(claim, points, f"{last.low:+.2f} to {last.high:+.2f}", last.verdict)
    return table


def main(
    data: Annotated[str, typer.Argument(help="cifar100, or a folder with train/ and test/.")],
    out: Annotated[Path, typer.Option(help="Gets a folder for each run, and the report.")],
    schedule: Schedule = Schedule["short"],
    only: Annotated[list[Run] | None, typer.Option(help="Train this run, with no report.")] = None,
) -> None:
    checkpoints = {run.value: train(run.value, data, out, schedule.value) for run in only or Run}
    if not only:
        report = gf.write_report(checkpoints, data, out / "report", overwrite=True)
        plotted = {name: report.models[name] for name in ("msdnet-ce", "msdnet-gcdm")}
        figure = plot_models(plotted, "macs")
        figure.set_size_inches(6, 3.4)
        figure.savefig(out / "report" / "budget.png", dpi=120)
        Console().print(claims(report), f"All the figures are in {out / 'report'}", markup=False)


if __name__ == "__main__":
    typer.run(main)
