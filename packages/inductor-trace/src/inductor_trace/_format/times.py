"""The stored forms of what is measured: compile spans, kernel times, the whole run, and memory."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

_Rate = Annotated[float, Meta(gt=0)]
_Time = Annotated[float, Meta(ge=0)]
_Bytes = Annotated[int, Meta(ge=0)]

Part = Literal["compile", "kernels", "overhead", "model", "optimizer", "data", "other", "profiling"]
Marker = Literal["optimizer step", "batch", "compiled call", "model call"]
Role = Literal["weight", "optimizer state", "gradient", "saved for backward", "temporary"]
Phase = Literal["forward", "backward", "optimizer", "compile"]


class Span(Struct, frozen=True, array_like=True):
    """A part of a compile that torch has timed, in seconds since 1970."""

    name: str
    phase: str
    start: float
    end: float


class CallTime(Struct, frozen=True, array_like=True):
    runs: int
    time_us: float | None
    bytes: int | None
    flops: int | None


class Peaks(Struct, frozen=True):
    """What a device reached in a float32 matrix product and in a copy."""

    gflops_per_s: _Rate
    gb_per_s: _Rate


class Times(Struct, frozen=True):
    """What `--profile` measured for one graph."""

    runs: int
    calls: tuple[CallTime, ...]
    spread: tuple[float, float] | None = None
    peaks: dict[str, Peaks] = {}
    """By type of device."""


class LineTime(Struct, frozen=True):
    """The time of one part of the run on one line."""

    part: Part
    file: str
    line: int
    time_us: _Time


class Steps(Struct, frozen=True, kw_only=True):
    """A step reaches from one marker on this line to the next. Those that compiled are left out."""

    marker: Marker
    file: str
    line: int
    count: int
    median_us: _Rate
    p99_us: _Rate
    range_us: tuple[float, float]
    """A quick step and a slow one."""


class Shapes(Struct, frozen=True):
    """How often the call on a line got tensors of these shapes."""

    file: str
    line: int
    shapes: tuple[tuple[int, ...], ...]
    calls: int


class RunTime(Struct, frozen=True, kw_only=True):
    """Where one thread's wall time went, from its first compiled call on."""

    parts: dict[Part, _Time]
    lines: tuple[LineTime, ...] = ()
    """The largest of those outside kernels and compiling."""
    between_graphs_us: _Time = 0.0
    """Eager code inside compiled functions, which is also in `parts`."""
    steps: Steps | None = None
    shapes: tuple[Shapes, ...] = ()
    other_shapes: int = 0
    """The calls whose shapes are not listed."""

    @property
    def total_us(self) -> float:
        return sum(self.parts.values())

    @property
    def running_us(self) -> float:
        """Without what a longer run would not repeat, and an unprofiled one would not have."""
        return self.total_us - self.parts.get("compile", 0) - self.parts.get("profiling", 0)


class LineMemory(Struct, frozen=True):
    """The tensors that one line made, and that are alive at the peak."""

    file: str | None
    line: int | None
    bytes: _Bytes
    role: Role
    tensors: int
    largest: _Bytes


class Sample(Struct, frozen=True, array_like=True):
    time_us: _Time
    bytes: _Bytes
    phase: Phase


class Memory(Struct, frozen=True, kw_only=True):
    device: str
    peak_bytes: _Bytes
    peak_file: str | None = None
    """With `peak_line`, the line whose tensor made the peak."""
    peak_line: int | None = None
    peak_phase: Phase = "forward"
    lines: tuple[LineMemory, ...] = ()
    """The largest first."""
    step: tuple[Sample, ...] = ()
    """Memory over the step that has the peak."""

    @property
    def by_role(self) -> dict[Role, int]:
        sums: dict[Role, int] = {}
        for line in self.lines:
            sums[line.role] = sums.get(line.role, 0) + line.bytes
        return dict(sorted(sums.items(), key=lambda item: -item[1]))
