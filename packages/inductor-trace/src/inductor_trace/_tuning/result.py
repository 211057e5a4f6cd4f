"""What the processes of `tune` tell each other, and its result under the names of `--json`."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Task = Literal["inference", "training", "generate"]
EAGER = "eager"


class Workload(Struct, frozen=True, kw_only=True):
    """The model that was found, and how it is called."""

    model: str
    """Its class."""
    expression: str = "model"
    """How the script names it."""
    file: str | None = None
    line: int | None = None
    """Where the script first calls it."""
    task: Task
    device: str
    calls: int
    """How many were watched."""
    shapes: int
    """How many of them differ in shapes or mode."""
    sampled: int
    varied: bool
    """Whether calls in the same mode differ in their shapes."""
    frozen: bool
    """No call needs a gradient, and the weights stay as they are."""
    transformers: bool = False
    share: float | None = None
    """Its share of the script's time."""
    notes: tuple[str, ...] = ()


class Candidate(Struct, frozen=True, kw_only=True):
    name: str
    code: str
    speedup: float | None = None
    """Eager's time over its own."""
    speedup_range: tuple[float, float] | None = None
    """The 95% confidence interval."""
    correct: bool | None = None
    """Whether it matches eager. None if that was not checked."""
    problem: str | None = None
    """Why it cannot win."""
    call_us: float | None = None
    p99_us: float | None = None
    first_calls_us: float | None = None
    """What its first calls cost beyond later ones."""
    break_even_calls: int | None = None
    peak_bytes: int | None = None


class LineTimes(Struct, frozen=True):
    """The time of one line's operators or kernels in a mean call."""

    file: str
    line: int
    code: str
    eager_us: float
    compiled_us: float


class Tuning(Struct, frozen=True, kw_only=True):
    """The result of `tune`."""

    format: int = 1
    best: str
    code: str
    """The lines to paste. Empty if the best is eager."""
    script_speedup: float | None = None
    """What the best one gains for the whole script, once its first calls are over."""
    workload: Workload
    candidates: tuple[Candidate, ...]
    """The fastest first."""
    lines: tuple[LineTimes, ...] = ()
    notes: tuple[str, ...] = ()


class Request(Struct, frozen=True, kw_only=True):
    """What a child process is to do."""

    action: Literal["time", "check draws", "lines"]
    job: str
    name: str
    code: str
    lower_precision: bool = False
    to_beat: float = 1.0
    """The best speed-up so far."""
    trace: str = ""
    """The folder for the trace that `lines` records."""


class Reply(Struct, frozen=True, kw_only=True):
    candidate: Candidate
    is_random: bool = False
    """Its results depend on random numbers, so it needs `check draws`."""
    lines: tuple[LineTimes, ...] = ()
