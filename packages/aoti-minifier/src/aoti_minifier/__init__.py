"""From a program that the compiler gets wrong to a repro of a few lines, and a workaround."""

from ._case.failure import Failure
from ._case.formats import Result
from ._commands.capture import compile_and_package
from ._commands.inspect import get_args
from ._commands.minify import minify
from ._commands.verify import verify
from ._common._version import __version__
from ._errors import InputError, MinifierError

__all__ = [
    "Failure",
    "InputError",
    "MinifierError",
    "Result",
    "__version__",
    "compile_and_package",
    "get_args",
    "minify",
    "verify",
]
