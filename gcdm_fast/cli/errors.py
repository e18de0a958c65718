"""Turning a user's mistake into one line and a failing exit status."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable

import typer

from gcdm_fast.errors import InputError, printable

_ARGUMENT = re.compile(r"`(\w+)`")


def reporting_mistakes[**P](command: Callable[P, None]) -> Callable[P, None]:
    """Wrap a command. The library raises `InputError` or `OSError` for bad input."""
    parameters = inspect.signature(command).parameters

    def as_flag(argument: re.Match[str]) -> str:
        return f"--{argument[1].replace('_', '-')}" if argument[1] in parameters else argument[0]

    def say(kind: str, message: str) -> None:
        typer.echo(f"{kind}: {printable(_ARGUMENT.sub(as_flag, message))}", err=True)

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with warnings.catch_warnings():
                # Pillow's warning about a huge image would come just before our error about it.
                warnings.filterwarnings("ignore", "Image size .* exceeds limit")
                warnings.showwarning = lambda message, *_, **__: say("Warning", str(message))
                command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader of a pipe has left.
        except (InputError, OSError) as error:
            say("Error", _describe(error))
            raise typer.Exit(1) from error

    return run


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
