"""The `predict` command."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gcdm_fast.cli import options
from gcdm_fast.errors import InputError, printable

if TYPE_CHECKING:
    from gcdm_fast.inference import FilePrediction

_WIDEST_NAME = 40


def predict(
    checkpoint: options.Checkpoint,
    # Unchecked here, where one unreadable path would stop them all.
    paths: Annotated[
        list[Path], typer.Argument(readable=False, help="Image files, or folders of them.")
    ],
    policy: options.Policy = None,
    as_json: options.AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of a table.")] = False,
    runtime: options.Runtime = "auto",
    precision: options.Precision = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Classify images. With a policy, each runs only as far as it needs to."""
    if as_json and as_csv:
        raise InputError("give --json or --csv, not both")
    from gcdm_fast.inference import predict_files

    model = options.open_model(checkpoint, options.resolve_device(device), classes, mean, std)
    engine = options.open_engine(model, policy, runtime, precision)
    if engine.policy and precision is None and engine.precision != engine.policy.precision:
        typer.echo(f"Running in {engine.precision}: {printable(str(engine.reason))}", err=True)
    failures = 0

    def reporting_failures(results: Iterable["FilePrediction"]) -> Iterator["FilePrediction"]:
        nonlocal failures
        for result in results:
            if result.error:
                failures += 1
                typer.echo(f"Error: {printable(result.error)}", err=True)
            yield result

    results = reporting_failures(
        predict_files(engine, paths, batch_size=batch_size, workers=workers)
    )
    if as_json:
        _print_json(results)
    elif as_csv:
        _print_csv(results)
    else:
        _print_table(results, model.class_names or ())
    if failures:
        raise typer.Exit(1)


def _print_json(results: Iterable["FilePrediction"]) -> None:
    sys.stdout.write("[")
    for number, result in enumerate(results):
        record = {name: None if v == math.inf else v for name, v in result._asdict().items()}
        sys.stdout.write(f"{',' if number else ''}\n{json.dumps(record)}")
    sys.stdout.write("\n]\n")


def _print_csv(results: Iterable["FilePrediction"]) -> None:
    from gcdm_fast.inference import FilePrediction

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(FilePrediction._fields)
    writer.writerows(map(_csv_cell, result) for result in results)


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would run these as formulas.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _print_table(results: Iterable["FilePrediction"], class_names: Iterable[str]) -> None:
    """Row by row, since a table that fits itself to its rows would have to hold them all."""
    width = min(max(map(len, ["Class", *class_names])), _WIDEST_NAME)
    print(f"{'Class':{width}}  Confidence  Uncertainty  Exit  File")
    for result in results:
        if result.class_name is not None and result.exit is not None:
            print(
                f"{printable(result.class_name):{width}}  {result.confidence:10.4g}  "
                f"{result.uncertainty:11.4f}  {result.exit + 1:4}  {printable(result.path)}"
            )
