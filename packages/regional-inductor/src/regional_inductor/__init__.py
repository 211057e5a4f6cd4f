"""Compile each distinct region of a PyTorch model once."""

from ._blocks.api import compile, report, restore, wait
from ._blocks.report import Report
from ._blocks.saving import load, save
from ._common._version import __version__
from ._marked.backend import compile_subgraphs
from ._marked.mark import region
from ._warning import RegionalWarning

__all__ = [
    "RegionalWarning",
    "Report",
    "__version__",
    "compile",
    "compile_subgraphs",
    "load",
    "region",
    "report",
    "restore",
    "save",
    "wait",
]
