"""What users are told: the report, and the warnings and errors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["inference", "forward", "backward", "step"]


@dataclass(frozen=True)
class Skip:
    """Something that took a slower path. `cause` is a fixed word; docs/skips.md lists them."""

    cause: str
    reason: str
    remedy: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.file else ""
        return f"{place}{self.reason}. {self.remedy}."


class SkipWarning(UserWarning):
    """Part of a graph takes a slower path. The results are still right."""


class SkipError(RuntimeError):
    """Raised in place of a `SkipWarning` under the option `strict`."""


class CaptureError(RuntimeError):
    """`capture` cannot record the function, or a call does not fit what it recorded."""


@dataclass(frozen=True)
class GraphReport:
    """One graph. If skips cut it into pieces, the counts are summed over the pieces."""

    name: str
    kind: Kind
    driver: str
    operators: int
    recorded_operators: int
    recordings: int
    replays: int
    unrecorded_calls: int
    memory_bytes: int
    skips: tuple[Skip, ...]

    def __str__(self) -> str:
        share = f"{self.recorded_operators} of {self.operators} operators, " * bool(self.operators)
        head = (
            f"{self.name} ({self.kind}, {self.driver}): {share}{self.recordings} recordings, "
            f"{self.replays} replays, {self.unrecorded_calls} unrecorded calls, "
            f"{self.memory_bytes / 1024:,.0f} KiB"
        )
        return "\n".join([head, *(f"  skip: {skip}" for skip in self.skips)])


@dataclass(frozen=True)
class Report:
    """The graphs that are alive and have been called since the last `reset`."""

    graphs: tuple[GraphReport, ...]

    @property
    def recordings(self) -> int:
        return sum(graph.recordings for graph in self.graphs)

    @property
    def replays(self) -> int:
        return sum(graph.replays for graph in self.graphs)

    @property
    def skips(self) -> tuple[Skip, ...]:
        return tuple(skip for graph in self.graphs for skip in graph.skips)

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs)) or "No graph has run."
