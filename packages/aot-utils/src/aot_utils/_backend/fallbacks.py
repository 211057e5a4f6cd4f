"""Work that runs in PyTorch instead of the backend."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from torch import fx

from .._common.frames import parse_frames, user_frame

__all__ = ["Fallback", "FallbackError", "FallbackWarning"]

log = logging.getLogger("aot_utils")


class FallbackWarning(UserWarning):
    """Part of a graph runs in PyTorch instead of the backend."""


class FallbackError(RuntimeError):
    """Part of a graph would run in PyTorch, and the backend is strict."""


@dataclass(frozen=True)
class Fallback:
    operator: str | None
    """None for a whole graph, or piece of one, that the compiler failed on."""
    reason: str
    kind: str
    """`forward`, `backward` or `inference`."""
    file: str | None
    line: int | None

    def __str__(self) -> str:
        place = f" at {self.file}:{self.line}" if self.file else ""
        return f"{self.operator or 'a graph'}{place} ({self.kind}): {self.reason}"


@dataclass(frozen=True)
class Division:
    """What is logged for a graph: how many operators the compiler took, and which it did not."""

    kind: str
    compiled: int
    left: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.kind} graph: {self.compiled} operators compiled, {len(self.left)} in PyTorch"


def place_of(*nodes: fx.Node) -> tuple[str | None, int | None]:
    """The user's line of the first of `nodes` that has one."""
    for node in nodes:
        if frame := user_frame(parse_frames(node.meta.get("stack_trace"))):
            return frame.file, frame.line
    return None, None
