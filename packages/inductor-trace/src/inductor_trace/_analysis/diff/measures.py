"""Compare what two runs took as a whole: step time, compile time and peak memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from ..._format import words
from ..._format.model import Trace
from .model import Change, Line, Measure, Measured, Thresholds
from .side import Side, code_of

OPTIONS: dict[Measured, str] = {"step time": "--profile", "memory": "--memory"}


def measures(before: Side, after: Side) -> Iterator[Measure]:
    """Those that both traces have."""
    old, new = before.trace, after.trace
    slowed = None
    if bool(old.memory) != bool(new.memory):
        slowed = "only one of the runs was slowed down by --memory"
    one, other = (trace.run_time and trace.run_time.steps for trace in (old, new))
    if one and other and one.marker == other.marker:
        (low, high), (new_low, new_high) = one.range_us, other.range_us
        overlap = low <= new_high and new_low <= high
        ranges = one.range_us, other.range_us
        yield Measure("step time", one.median_us, other.median_us, *ranges, overlap, slowed)
    if (earlier := _compile_us(old)) and (later := _compile_us(new)):
        caveat = None
        if len({frozenset(bool(g.cached) for g in t.graphs) for t in (old, new)}) > 1:
            caveat = "only one of the runs found its graphs in the cache"
        yield Measure("compile time", earlier, later, caveat=caveat)
    if (
        old.memory
        and new.memory
        and old.memory.peak_bytes
        and old.memory.device == new.memory.device
    ):
        yield Measure("memory", old.memory.peak_bytes, new.memory.peak_bytes)


def judge(
    found: list[Measure], thresholds: Thresholds, before: Side, after: Side
) -> tuple[list[Change], list[str], list[str]]:
    """The changes; the thresholds that could not be applied; and what is too noisy to judge."""
    changes, missing, noisy = [], [], []
    by_subject = {measure.subject: measure for measure in found}
    for subject, threshold in thresholds.of_whole_run().items():
        if (measure := by_subject.get(subject)) is None:
            option = f"; record both with {OPTIONS[subject]}" if subject in OPTIONS else ""
            missing.append(f"the traces have no {subject} that can be compared{option}")
        elif measure.caveat:
            missing.append(f"{subject} cannot be compared: {measure.caveat}")
        elif abs(measure.percent) <= threshold:
            continue
        elif measure.within_noise:
            noisy.append(noise(subject, measure.percent))
        else:
            changes.append(_change(measure, before, after))
    return changes, missing, noisy


def noise(name: str, percent: float) -> str:
    return (
        f"{name} differs by {percent:+.0f}%, which is within its noise; "
        "record more runs on an idle machine"
    )


def _change(measure: Measure, before: Side, after: Side) -> Change:
    grew, is_memory = measure.percent > 0, measure.subject == "memory"
    show: Callable[[float], str] = words.size if is_memory else words.duration
    return Change(
        subject=measure.subject,
        how=("larger" if grew else "smaller") if is_memory else "slower" if grew else "faster",
        detail=f"{measure.percent:+.0f}%",
        before=(show(measure.before),),
        after=(show(measure.after),),
        lines_before=_grown_most(after, before) if is_memory and not grew else (),
        lines_after=_grown_most(before, after) if is_memory and grew else (),
    )


def _grown_most(smaller: Side, larger: Side) -> tuple[Line, ...]:
    """Lines are matched by their text, since they may have moved."""
    growth: Counter[tuple[str, ...]] = Counter()
    lines = {}
    for sign, side in ((-1, smaller), (1, larger)):
        for held in side.trace.memory.lines if side.trace.memory else ():
            found = side.lines(held.file, held.line)
            key = code_of(found) if any(code_of(found)) else tuple(line.name for line in found)
            growth[key] += sign * held.bytes
            lines[key] = found
    return tuple(line for key, _ in (+growth).most_common(3) for line in lines[key])


def _compile_us(trace: Trace) -> float:
    return 1e6 * sum(compile.seconds or 0 for compile in trace.compiles)
