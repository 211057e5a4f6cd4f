"""Runs the checks that wait for the end of the program's backward. It imports no compiler."""

from __future__ import annotations

from typing import Any

import torch

from .session import Session


def run_backward(session: Session, original: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the call into the autograd engine."""
    try:
        return original(*args, **kwargs)
    finally:
        while session.after_backward and torch._C._current_graph_task_id() == -1:
            session.mark(None)
            session.after_backward.pop(0)()
