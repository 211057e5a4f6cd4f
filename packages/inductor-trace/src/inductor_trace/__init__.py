"""See what the PyTorch 2 compiler did to your model, and what it costs."""

from ._analysis.check import CheckError, check
from ._common._version import __version__
from ._format.load import load
from ._format.model import (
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
from ._format.storage import TraceError
from ._recording.record import record
from ._tuning.result import Tuning
from ._tuning.tune import tune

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
    "Tuning",
    "Unfused",
    "__version__",
    "check",
    "load",
    "record",
    "tune",
]
