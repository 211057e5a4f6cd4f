"""Which line of the user's code something came from."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType

import torch
from torch import fx

Place = tuple[str, int] | tuple[None, None]

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def _innermost(frames: Iterable[tuple[str, int]]) -> Place:
    """The first of `frames`, which go outwards, that is neither torch's nor ours."""
    for file, line in frames:
        if not file.startswith(_LIBRARIES) and not file.startswith("<eval_with_key>"):
            return file, line
    return None, None


def place_of(node: fx.Node) -> Place:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return _innermost((file, int(line)) for file, line in reversed(frames))


def current_place() -> Place:
    return _innermost((frame.f_code.co_filename, n) for frame, n in traceback.walk_stack(None))


def place_of_error(trace: TracebackType | None) -> Place:
    frames = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(trace)]
    return _innermost(reversed(frames))
