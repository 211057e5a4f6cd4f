"""From a model that AOTInductor fails on to a repro of a few lines."""

from ._capture import compile_and_package
from ._common._version import __version__
from ._errors import InputError, MinifierError
from ._failure import Failure
from ._inspect import get_args
from ._minify import minify
from ._saved import Result

__all__ = [
    "Failure",
    "InputError",
    "MinifierError",
    "Result",
    "__version__",
    "compile_and_package",
    "get_args",
    "minify",
]
