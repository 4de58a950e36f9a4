"""Exceptions and warnings."""


class InputError(ValueError):
    """Invalid input that the user can correct. The message names the cause."""


class ConvergenceWarning(RuntimeWarning):
    """An iterative solve reached its iteration limit."""
