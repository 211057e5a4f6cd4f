"""The whole run's time: its parts under their names, and those that are worth a finding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._format.times import LineTime, Part, RunTime

NAMES: dict[Part, str] = {
    "compile": "compiling",
    "kernels": "kernels",
    "overhead": "guards and wrappers",
    "model": "eager model code",
    "optimizer": "the optimizer",
    "data": "waiting for data",
    "other": "other Python",
    "profiling": "this profile",
}
_INSIDE: tuple[Part, ...] = ("compile", "kernels", "overhead")
# A part with less of the running time than this is not worth the user's attention.
_NOTABLE = 0.1


class Cost(NamedTuple):
    part: Part
    time_us: float
    share: float
    line: LineTime | None


def summary(run: RunTime) -> dict[str, float]:
    inside = {str(part): run.parts.get(part, 0.0) for part in _INSIDE}
    outside = sum(time for part, time in run.parts.items() if part not in _INSIDE)
    return {"total": run.total_us, **inside, "outside": outside}


def costs(run: RunTime) -> Iterator[Cost]:
    """The parts of the running time, the largest first, each with its largest line."""
    for part, time in sorted(run.parts.items(), key=lambda item: -item[1]):
        if time and run.running_us > 0 and part not in ("compile", "profiling"):
            line = next((line for line in run.lines if line.part == part), None)
            yield Cost(part, time, time / run.running_us, line)


def notable_costs(run: RunTime) -> list[Cost]:
    """Kernels have findings of their own."""
    return [cost for cost in costs(run) if cost.share >= _NOTABLE and cost.part != "kernels"]
