"""The error that tells a caller's mistake from a fault of the library."""


class InputError(ValueError):
    """An argument, a file or a model is not what the call needs.

    The message names arguments in backticks, which the command line turns into its flags.
    """
