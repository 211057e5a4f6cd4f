"""Which line of the user's code something came from."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterable
from types import FrameType, TracebackType

from torch import fx

from .._common.frames import Frame, parse_frames, user_frame


def frame_of(*nodes: fx.Node) -> Frame | None:
    """That of the first node which has one."""
    found = (user_frame(parse_frames(node.meta.get("stack_trace"))) for node in nodes)
    return next(filter(None, found), None)


def current_frame() -> Frame | None:
    return _innermost(reversed(list(traceback.walk_stack(inspect.currentframe()))))


def frame_of_error(trace: TracebackType | None) -> Frame | None:
    return _innermost(traceback.walk_tb(trace))


def _innermost(stack: Iterable[tuple[FrameType, int]]) -> Frame | None:
    return user_frame(Frame(frame.f_code.co_filename, line) for frame, line in stack)
