"""The two ways in which a command fails."""


class InputError(ValueError):
    """Bad input. The message says what was found, where, and what to do. Exit status 2."""


class RunError(RuntimeError):
    """The run failed. Exit status 1."""
