"""`verify`: the checks of `diagnose` for one call, in a test or a notebook."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from .._output.diagnosis import checked_lines


def verify(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Compile a function or a module, and check one call against eager mode.

    Outputs, gradients, changes to inputs and buffers, aliasing, dtypes and shapes are compared. If
    it is compiled already, its own backend and options are used. It runs on deep copies of the
    module and the arguments, up to four times, so its other Python state does change.

    Returns a few lines on what was checked. Raises `AssertionError` for a fault of the compiler,
    and warns of any part that could not be checked.
    """
    from .._checks.one_call import check_call

    log, traced = check_call(function, args, kwargs)
    if log.faults:
        lines = (
            f"{f.kind} failure in {f.spot.place} ({f.compiler}): {f.message}" for f in log.faults
        )
        raise AssertionError("\n".join(lines))
    gaps = log.gaps or ["the compiler, since the call has no graph"] * (not log.graphs)
    for gap in gaps:
        warnings.warn(f"not checked: {gap}", stacklevel=2)
    return "\n".join(checked_lines(log.graphs, log.gaps, traced))
