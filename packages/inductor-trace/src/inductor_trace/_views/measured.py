"""The whole run's time and its memory, in the words that the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence

from .._common.text import counted
from .._format import words
from .._format.places import Places
from .._format.times import Memory, RunTime, Sample, Shapes

_SHAPES, _BARS = 4, "▁▂▃▄▅▆▇█"
_PHASES = {
    "forward": "",
    "backward": ", in the backward",
    "optimizer": ", in the optimizer",
    "compile": ", while compiling",
}
SLOWED = "--memory slows Python code down, so record times in a run without it."


def whole_time(run: RunTime) -> str:
    once = [
        f"{words.duration(time)} {name}"
        for part, name in (("compile", "compiling"), ("profiling", "for this profile"))
        if (time := run.parts.get(part, 0)) >= 0.005 * run.total_us  # type: ignore[call-overload]
    ]
    running = f"{words.duration(max(run.running_us, 0))} running"
    return f"{words.duration(run.total_us)}: {', '.join([*once, running])}" if once else running


def steps(run: RunTime, places: Places) -> str:
    if (found := run.steps) is None:
        return "No steps were found: no optimizer step, batch or long enough call came twice."
    return (
        f"{counted(found.count, 'step')}, from one {found.marker} to the next "
        f"({places.place(found.file or None, found.line)}): "
        f"median {words.duration(found.median_us)}, p99 {words.duration(found.p99_us)}"
    )


def shapes(run: RunTime, places: Places) -> list[str]:
    """One line for each place that got tensors, the busiest first."""
    groups: dict[tuple[str, int], list[Shapes]] = {}
    for arrival in run.shapes:
        groups.setdefault((arrival.file, arrival.line), []).append(arrival)
    lines = []
    for (file, line), group in groups.items():
        count = "over " * bool(run.other_shapes) + counted(len(group), "shape")
        listed = [f"{_listed(item.shapes)} x{item.calls}" for item in group[:_SHAPES]]
        if group[_SHAPES:]:
            listed = [_ranges([item.shapes for item in group]), f"most often {listed[0]}"]
        lines.append(f"{count} at {places.place(file or None, line)}: {'; '.join(listed)}")
    return lines


def peak(memory: Memory, places: Places) -> str:
    place = f" at {places.place(memory.peak_file, memory.peak_line)}" if memory.peak_file else ""
    return f"{words.size(memory.peak_bytes)} on {memory.device}{place}{_PHASES[memory.peak_phase]}"


def roles(memory: Memory) -> str:
    return ", ".join(f"{role} {words.size(size)}" for role, size in memory.by_role.items())


def curve(samples: Sequence[Sample], width: int) -> str:
    """The highest value in each of `width` spans of time, as bars that start at zero."""
    span, top = samples[-1].time_us / width or 1, max(s.bytes for s in samples) or 1
    highest, level, index = [], 0, 0
    for column in range(1, width + 1):
        highest.append(level)
        while index < len(samples) and (samples[index].time_us <= column * span or column == width):
            level, index = samples[index].bytes, index + 1
            highest[-1] = max(highest[-1], level)
    return "".join(_BARS[round(value / top * (len(_BARS) - 1))] for value in highest)


def _listed(shapes: Sequence[Sequence[object]]) -> str:
    return " ".join(dict.fromkeys(f"[{', '.join(map(str, shape))}]" for shape in shapes))


def _ranges(arrivals: list[tuple[tuple[int, ...], ...]]) -> str:
    """Such as `[32, 9..128]`, over the calls that had tensors of the same ranks as the first."""
    alike = [a for a in arrivals if list(map(len, a)) == list(map(len, arrivals[0]))]
    sizes = [zip(*tensor, strict=True) for tensor in zip(*alike, strict=True)]
    return _listed([[f"{min(s)}..{max(s)}" if len(set(s)) > 1 else s[0] for s in t] for t in sizes])
