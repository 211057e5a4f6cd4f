"""Compile each distinct region of a PyTorch model once, and keep whole-model speed."""

from ._backend import compile_subgraphs
from ._common._version import __version__
from ._mark import region
from ._model import compile, report, restore
from ._report import Report
from ._warning import RegionalWarning

__all__ = [
    "RegionalWarning",
    "Report",
    "__version__",
    "compile",
    "compile_subgraphs",
    "region",
    "report",
    "restore",
]
