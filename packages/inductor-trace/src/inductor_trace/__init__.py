"""See what the PyTorch 2 compiler did to your model, and what it costs."""

from ._check import CheckError, check
from ._common._version import __version__
from ._folder import TraceError
from ._load import load
from ._model import (
    Autotuning,
    Call,
    Compile,
    Failure,
    Gap,
    Graph,
    GraphBreak,
    Recompile,
    Source,
    Trace,
    Unfused,
)
from ._record import record

__all__ = [
    "Autotuning",
    "Call",
    "CheckError",
    "Compile",
    "Failure",
    "Gap",
    "Graph",
    "GraphBreak",
    "Recompile",
    "Source",
    "Trace",
    "TraceError",
    "Unfused",
    "__version__",
    "check",
    "load",
    "record",
]
