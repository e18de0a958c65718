"""The list of commands, and the entry point."""

import gc
from collections.abc import Callable

import typer

from gcdm_fast.cli.accelerate import accelerate
from gcdm_fast.cli.calibrate import calibrate
from gcdm_fast.cli.demo import demo
from gcdm_fast.cli.errors import reporting_mistakes
from gcdm_fast.cli.evaluate import evaluate
from gcdm_fast.cli.explain import explain
from gcdm_fast.cli.export import export
from gcdm_fast.cli.info import info
from gcdm_fast.cli.predict import predict
from gcdm_fast.cli.report import report
from gcdm_fast.cli.train import train

_COLLECTIONS_PER_FULL_ONE = 200

app = typer.Typer(
    help="Fast multi-exit image classifiers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: list[Callable[..., None]] = [
    demo,
    accelerate,
    train,
    evaluate,
    calibrate,
    predict,
    report,
    explain,
    export,
    info,
]
for command in _COMMANDS:
    app.command()(reporting_mistakes(command))


def main() -> None:
    # Full collections walk all that torch defines: a second in all, during its import and at exit.
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
    try:
        app(prog_name="gcdm-fast")
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
