"""The result of a comparison, under the names that `diff --json` prints."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from ..._format.gaps import Missing

Measured = Literal["step time", "compile time", "memory"]
Subject = Literal[
    "graph",
    "kernel",
    "operators",
    "graph break",
    "recompile",
    "failure",
    "setting",
    "time",
    Measured,
]
How = Literal[
    "added",
    "removed",
    "changed",
    "fused otherwise",
    "reordered",
    "slower",
    "faster",
    "larger",
    "smaller",
]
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
    caveat: str | None = None
    """Why the two say nothing about the program."""

    @property
    def percent(self) -> float:
        return 100 * (self.after_us / self.before_us - 1)


class Measure(Struct, frozen=True):
    """A figure of the whole run, in microseconds or bytes."""

    subject: Measured
    before: float
    after: float
    before_range: tuple[float, float] | None = None
    after_range: tuple[float, float] | None = None
    within_noise: bool = False
    caveat: str | None = None
    """Why the two say nothing about the program."""

    @property
    def percent(self) -> float:
        return 100 * (self.after / self.before - 1)


class Thresholds(Struct, frozen=True, kw_only=True):
    """The percentages by which a figure may differ."""

    time_threshold: float | None = None
    step_threshold: float | None = None
    compile_threshold: float | None = None
    memory_threshold: float | None = None

    def of_whole_run(self) -> dict[Measured, float]:
        given: dict[Measured, float | None] = {
            "step time": self.step_threshold,
            "compile time": self.compile_threshold,
            "memory": self.memory_threshold,
        }
        return {subject: value for subject, value in given.items() if value is not None}

    def needs(self) -> list[Missing]:
        """The measurements in which a gap makes a trace incomplete."""
        given = {
            Missing.TIMES: self.time_threshold,
            Missing.RUN_TIME: self.step_threshold,
            Missing.MEMORY: self.memory_threshold,
        }
        return [part for part, value in given.items() if value is not None]


class Diff(Struct, frozen=True):
    changes: tuple[Change, ...]
    times: tuple[GraphTime, ...]
    notes: tuple[str, ...]
    """What could not be compared."""
    incomplete: tuple[str, ...] = ()
    """Why a change may be missing from `changes`."""
    untimed: tuple[str, ...] = ()
    """What a threshold could not be applied to."""
    noisy: tuple[str, ...] = ()
    """What is past its threshold, but within its noise or not the same work."""
    measures: tuple[Measure, ...] = ()

    @property
    def is_partial(self) -> bool:
        return bool(self.incomplete or self.untimed)
