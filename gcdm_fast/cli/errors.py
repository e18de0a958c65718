"""Turning a user's mistake into one line and a failing exit status."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec

import typer

P = ParamSpec("P")


def reporting_mistakes(command: Callable[P, None]) -> Callable[P, None]:
    """Wrap a command. The library raises `ValueError` or `OSError` for bad input."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        # Pillow's warning about a huge image would come just before our error about it.
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer ends quietly when the reader of a pipe has left.
        except (ValueError, OSError) as error:
            typer.echo(f"Error: {printable(_describe(error))}", err=True)
            raise typer.Exit(1) from error

    return run


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot break a line or drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
