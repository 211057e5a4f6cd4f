"""Record a model once and replay it: `torch.compile(model, backend="npugraph")`, or `capture`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._common._version import __version__
from ._report import CaptureError, GraphReport, Report, Skip, SkipError, SkipWarning

if TYPE_CHECKING:
    from ._capture.captured import capture
    from ._capture.step import capture_step
    from ._install import install, uninstall
    from ._npugraphify import npugraphify
    from ._replay.pacing import warm_up
    from ._replay.registry import mark_step_begin, report, reset

__all__ = [
    "CaptureError",
    "GraphReport",
    "Report",
    "Skip",
    "SkipError",
    "SkipWarning",
    "__version__",
    "capture",
    "capture_step",
    "install",
    "mark_step_begin",
    "npugraphify",
    "report",
    "reset",
    "uninstall",
    "warm_up",
]

# These import torch, which `--help` should not wait for.
_LAZY = {
    "capture": "_capture.captured",
    "capture_step": "_capture.step",
    "install": "_install",
    "mark_step_begin": "_replay.registry",
    "npugraphify": "_npugraphify",
    "report": "_replay.registry",
    "reset": "_replay.registry",
    "uninstall": "_install",
    "warm_up": "_replay.pacing",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
