"""Gates for CI: fail when a trace exceeds a limit, or worse than a baseline."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from .._common.text import counted, plain
from .._format import words
from .._format.archive import opened
from .._format.gaps import Missing, why_incomplete
from .._format.load import load
from .._format.model import Call, Trace
from .._format.storage import TraceError
from .diff.model import Change, Diff, Line, Subject, Thresholds
from .diff.side import Side
from .diff.traces import Event, compare
from .ranks import Ranks

_LINES_NAMED = 5
_CHECK_NAMES: dict[Subject, str] = {"graph break": "graph_breaks", "recompile": "recompiles"}


class CheckError(AssertionError):
    """A trace has failed a check. The message names each cause and its source line."""


class Cause(Struct, frozen=True):
    file: str | None
    line: int | None
    code: str
    reason: str


class Violation(Struct, frozen=True):
    check: str
    message: str
    causes: tuple[Cause, ...] = ()

    def __str__(self) -> str:
        lines = [self.message]
        for cause in self.causes:
            place = f"{cause.file}:{cause.line or '?'}" if cause.file else "no source line"
            lines += [f"  {place}: {cause.reason}", *filter(str.strip, [f"      {cause.code}"])]
        return "\n".join(map(plain, lines))


class Limits(Thresholds, frozen=True, kw_only=True):
    max_graph_breaks: int | None = None
    max_recompiles: int | None = None
    max_kernels: int | None = None
    max_memory_mb: float | None = None
    against: Path | None = None

    def __post_init__(self) -> None:
        for name, limit in asdict(self).items():
            if limit is None or name == "against":
                continue
            if not (isinstance(limit, int | float) and limit >= 0):
                raise TraceError(f"{name} must be a number of 0 or more, not {limit!r}")
            if name.endswith("_threshold") and self.against is None:
                noun = name.replace("_", " ")
                raise TraceError(f"a {noun} needs a baseline: give --against (against=)")

    def needs(self) -> list[Missing]:
        return super().needs() + [Missing.MEMORY] * (self.max_memory_mb is not None)


def check(
    folder: str | os.PathLike[str],
    *,
    max_graph_breaks: int | None = None,
    max_recompiles: int | None = None,
    max_kernels: int | None = None,
    max_memory_mb: float | None = None,
    against: str | os.PathLike[str] | None = None,
    time_threshold: float | None = None,
    step_threshold: float | None = None,
    compile_threshold: float | None = None,
    memory_threshold: float | None = None,
) -> None:
    """Raise `CheckError` if the trace in `folder` exceeds a limit on any rank.

    A failed compile always fails, and so does a trace that is incomplete or has no compile.

    Args:
        max_kernels: The most kernel calls in all graphs together.
        max_memory_mb: The highest peak, in a trace that was recorded with `memory=True`.
        against: A trace to compare with. New graph breaks, recompiles and more kernels fail.
        time_threshold: With `against`, the percentage by which a graph may be slower.
        step_threshold: The same for the median step.
        compile_threshold: The same for the time of all compiles.
        memory_threshold: The percentage by which the peak of memory may be higher.
    """
    limits = Limits(
        max_graph_breaks=max_graph_breaks,
        max_recompiles=max_recompiles,
        max_kernels=max_kernels,
        max_memory_mb=max_memory_mb,
        against=None if against is None else Path(against),
        time_threshold=time_threshold,
        step_threshold=step_threshold,
        compile_threshold=compile_threshold,
        memory_threshold=memory_threshold,
    )
    if found := violations(Path(folder), limits):
        raise CheckError("\n".join(map(str, found)))


def _warn(reason: str) -> None:
    warnings.warn(f"not judged: {reason}", stacklevel=2)


def violations(
    path: Path, limits: Limits, unsure: Callable[[str], None] = _warn
) -> list[Violation]:
    """`unsure` is told of each time that is too noisy to judge."""
    with opened(path) as folder:
        trace = load(folder)
        side = Side(trace, folder)
        found = [*_always_checked(trace, side, limits), *_over_limits(trace, side, limits)]
        if limits.against is not None:
            with opened(limits.against) as earlier:
                baseline = Side(load(earlier), earlier)
                found += _incomplete("baseline", baseline, limits)
                diff = compare(baseline, side, limits)
                found += _regressions(diff, baseline, side, limits)
                for reason in diff.noisy:
                    unsure(reason)
    return found


def _always_checked(trace: Trace, side: Side, limits: Limits) -> Iterator[Violation]:
    """What fails without any limit. An incomplete trace must not pass as a good one."""
    # An eager program has a step time and a peak to check.
    if not trace.compiles and not {Missing.RUN_TIME, Missing.MEMORY} & set(limits.needs()):
        yield Violation("complete", "Nothing was compiled, so there is nothing to check.")
    yield from _incomplete("trace", side, limits)
    if failures := side.trace.failures:
        yield Violation(
            "failures", counted(len(failures), "failed compile"), _causes(side, failures)
        )
    for difference in Ranks(trace).differences:
        if difference.can_hang:
            cause = _cause(side.lines(difference.file, difference.line), difference.reason)
            yield Violation("collectives", difference.title, (cause,))


def _incomplete(noun: str, side: Side, limits: Limits) -> Iterator[Violation]:
    # The collectives of several ranks are compared by their kernel calls.
    kernels = limits.max_kernels is not None or limits.against is not None or side.ranks > 1
    for reason in why_incomplete(side.trace, kernels=kernels, measures=limits.needs()):
        yield Violation("complete", f"The {noun} is incomplete: {reason}")


def _over_limits(trace: Trace, side: Side, limits: Limits) -> Iterator[Violation]:
    ranks = sorted({compile.rank for compile in trace.compiles}) or [0]
    recompiles = [
        [c.recompile for c in trace.compiles if c.recompile and c.rank == r] for r in ranks
    ]
    events: list[tuple[Subject, int | None, Sequence[Event]]] = [
        ("graph break", limits.max_graph_breaks, trace.graph_breaks),
        ("recompile", limits.max_recompiles, max(recompiles, key=len)),
    ]
    for noun, limit, found in events:
        if limit is not None and len(found) > limit:
            message = f"{counted(len(found), noun)}; the limit is {limit}"
            yield Violation(_CHECK_NAMES[noun], message, _causes(side, found))
    calls = _most_calls(trace)
    if limits.max_kernels is not None and len(calls) > limits.max_kernels:
        counts = Counter((s.file, s.line) for call in calls for s in call.sources[:1])
        causes = (
            _cause(side.lines(*place), counted(count, "call"))
            for place, count in counts.most_common(_LINES_NAMED)
        )
        message = f"{counted(len(calls), 'kernel call')}; the limit is {limits.max_kernels}"
        yield Violation("kernels", message, tuple(causes))
    if limits.max_memory_mb is not None:
        yield from _over_memory(side, limits.max_memory_mb * 1e6)


def _over_memory(side: Side, limit: float) -> Iterator[Violation]:
    if (memory := side.trace.memory) is None:
        yield Violation("complete", "The trace has no peak of memory; record it with --memory.")
    elif memory.peak_bytes > limit:
        causes = (
            _cause(side.lines(held.file, held.line), f"{words.size(held.bytes)}, {held.role}")
            for held in memory.lines[:_LINES_NAMED]
        )
        message = f"The peak is {words.size(memory.peak_bytes)}; the limit is {words.size(limit)}"
        yield Violation("memory", message, tuple(causes))


def _regressions(diff: Diff, before: Side, after: Side, limits: Limits) -> Iterator[Violation]:
    def causes(changes: list[Change]) -> tuple[Cause, ...]:
        return tuple(_cause(c.lines_after, f"{c.title}: {c.detail}") for c in changes)

    for reason in diff.untimed:
        yield Violation("complete", f"The measurements are incomplete: {reason}")
    for subject in _CHECK_NAMES:
        if new := [c for c in diff.changes if (c.subject, c.how) == (subject, "added")]:
            count = counted(sum(change.count for change in new), f"new {subject}")
            yield Violation(_CHECK_NAMES[subject], count, causes(new))
    old, now = (sum(len(graph.calls) for graph in side.trace.graphs) for side in (before, after))
    if now > old:
        kernels = [c for c in diff.changes if c.subject in ("kernel", "graph")]
        grown = sorted(kernels, key=lambda c: c.count * (len(c.before) - len(c.after)))
        grown = [change for change in grown if len(change.after) > len(change.before)]
        message = f"{counted(now, 'kernel call')}; the baseline has {old}"
        yield Violation("kernels", message, causes(grown[:_LINES_NAMED]))
    worse = [change for change in diff.changes if change.how in ("slower", "larger")]
    if slower := [change for change in worse if change.subject == "time"]:
        message = f"Slower than the baseline by over {limits.time_threshold:g}%"
        yield Violation("time", message, causes(slower))
    for measured, threshold in limits.of_whole_run().items():
        for change in (change for change in worse if change.subject == measured):
            yield Violation(
                measured.replace(" ", "_"),
                f"{measured.capitalize()} has grown by over {threshold:g}%: "
                f"{change.before[0]} -> {change.after[0]}",
                tuple(_cause([line], "holds more than before") for line in change.lines_after),
            )


def _most_calls(trace: Trace) -> list[Call]:
    calls: dict[int, list[Call]] = {}
    for graph in trace.graphs:
        calls.setdefault(graph.rank, []).extend(graph.calls)
    return max(calls.values(), key=len, default=[])


def _causes(side: Side, events: Sequence[Event]) -> tuple[Cause, ...]:
    return tuple(dict.fromkeys(_cause(side.lines(e.file, e.line), e.reason) for e in events))


def _cause(lines: Sequence[Line], reason: str) -> Cause:
    if not lines:
        return Cause(None, None, "", reason)
    return Cause(lines[0].file, lines[0].line, lines[0].code, reason)
