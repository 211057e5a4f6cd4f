"""The result of a comparison, under the names that `diff --json` prints."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Subject = Literal[
    "graph", "kernel", "operators", "graph break", "recompile", "failure", "setting", "time"
]
How = Literal["added", "removed", "changed", "fused otherwise", "reordered", "slower", "faster"]
# Where the wording for people differs from the value in JSON.
_WORDING: dict[How, str] = {"fused otherwise": "fused differently"}


class Line(Struct, frozen=True):
    file: str
    line: int | None
    name: str
    """The file's shortest distinct name, and the line's number."""
    code: str


class Change(Struct, frozen=True, kw_only=True):
    subject: Subject
    how: How
    detail: str
    graph: str | None = None
    before: tuple[str, ...] = ()
    """Kernels, or values."""
    after: tuple[str, ...] = ()
    lines_before: tuple[Line, ...] = ()
    lines_after: tuple[Line, ...] = ()
    count: int = 1
    """How many places have this same change, as the layers of a model do."""

    @property
    def kind(self) -> str:
        return f"{self.subject} {_WORDING.get(self.how, self.how)}"

    @property
    def title(self) -> str:
        times = f" in {self.count} places" if self.count > 1 else ""
        where = f" ({self.graph})" if self.graph else ""
        return f"{self.kind.capitalize()}{times}{where}"


class LineTime(Struct, frozen=True):
    line: Line
    before_us: float
    after_us: float


class GraphTime(Struct, frozen=True):
    """Kernel time in one run."""

    graph: str
    before_us: float
    after_us: float
    lines: tuple[LineTime, ...]
    """The lines whose time has changed most."""
    before_range_us: tuple[float, float] | None = None
    """A quick run and a slow one."""
    after_range_us: tuple[float, float] | None = None
    within_noise: bool = False
    """The two ranges overlap."""

    @property
    def percent(self) -> float:
        return 100 * (self.after_us / self.before_us - 1)


class Diff(Struct, frozen=True):
    changes: tuple[Change, ...]
    times: tuple[GraphTime, ...]
    notes: tuple[str, ...]
    """What could not be compared."""
    incomplete: tuple[str, ...] = ()
    """Why a change may be missing from `changes`."""
    untimed: tuple[str, ...] = ()
    """With a time threshold, the graphs that it could not be applied to."""
    noisy: tuple[str, ...] = ()
    """With a time threshold, the graphs that are past it, but within their noise."""

    @property
    def is_partial(self) -> bool:
        return bool(self.incomplete or self.untimed)
