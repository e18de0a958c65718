"""The error that tells a caller's mistake from a fault of the library."""


class InputError(ValueError):
    """An argument, a file or a model is not what the call needs.

    The message names arguments in backticks, which the command line turns into its flags.
    """


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot break a line or drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
