"""The warning that makes every fallback to a slower path visible."""

import warnings


class RegionalWarning(UserWarning):
    """Something runs slower than was asked for. Its results are still right."""


def warn(message: str) -> None:
    warnings.warn(message, RegionalWarning, stacklevel=3)
