"""What to fix first: what did not compile, and then the rest by the time that it takes.

Without times, what compiles too often comes before what is large.
"""

from __future__ import annotations

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from .._common.frames import user_frame
from .._common.text import counted
from .._format import words
from .._format.model import Call, Compile, Failure, Frame, GraphBreak, Recompile, Trace
from .._parsing.messages import guard_subject, guarded_size, is_break_of_optimizer
from . import account, remedies
from .ranks import Difference
from .totals import Totals

# A kernel with less of the time than this is not worth the user's attention.
_NOTABLE = 0.05
_MOSTLY_OVERHEAD = 0.3
_HOT_SPOTS = 2


class Finding(Struct, frozen=True):
    severity: Literal["error", "warning", "cost"]
    title: str
    file: str | None
    line: int | None
    reason: str
    remedy: str = ""
    time_us: float | None = None
    """The time that it took in this run, which is the most that a fix can win."""


def findings(trace: Trace, totals: Totals, ranks: Sequence[Difference]) -> list[Finding]:
    diverging = [
        Finding("error" if d.can_hang else "warning", d.title, d.file, d.line, d.reason, d.remedy)
        for d in ranks
    ]
    failures = [
        Finding("error", f"Compile failed ({f.error})", f.file, f.line, f.reason, _minify(trace, f))
        for f in trace.failures
    ]
    run = trace.run_time
    own = [found for found in trace.graph_breaks if not is_break_of_optimizer(found)]
    # Which break costs what is not known, so they share the time that all of them may cost.
    lost = run and (run.between_graphs_us + run.parts.get("overhead", 0)) / max(len(own), 1)
    breaks = [replace(_graph_break(found), time_us=lost) for found in own]
    found = [
        *diverging,
        *dict.fromkeys(failures),
        *_recompiles(trace),
        *breaks,
        *_cache_bypasses(trace),
        *_hot_spots(trace, totals),
        *(_outside(cost, trace) for cost in (account.notable_costs(run) if run else ())),
    ]
    if run:
        return sorted(found, key=_gain, reverse=True)
    return sorted(found, key=lambda item: ("error", "warning", "cost").index(item.severity))


def _gain(finding: Finding) -> float:
    """An error with no time, such as a failure or ranks that can hang, comes before all."""
    if finding.time_us is None:
        return math.inf if finding.severity == "error" else 0.0
    return finding.time_us


def why_no_times(trace: Trace, totals: Totals) -> str | None:
    """Why a trace has no kernels or no times, if it has none."""
    if not trace.compiles and (trace.run_time or trace.memory):
        return "Nothing was compiled, so there are no kernels to show."
    if not trace.compiles:
        return "Nothing was compiled: torch.compile starts only when its result is called."
    if not trace.graphs and trace.imported:
        return "The log has no Inductor graph, so there are no kernels to show."
    if not trace.graphs:
        return "No graph reached Inductor, so there are no kernels to show."
    if totals.timed or not totals.kernels or trace.imported:
        return None
    if trace.profiled:
        return "No kernel was timed: a graph's first run is left out, so run it at least twice."
    return "Kernels were not timed; add --profile (profile=True) for that."


def _minify(trace: Trace, failure: Failure) -> str:
    """Only a failure inside a backend has a graph to shrink."""
    failed = {graph.compile_id for graph in trace.graphs if graph.failed}
    if failure.compile_id not in failed and failure.error != "BackendCompilerFailed":
        return ""
    program = "SCRIPT" if trace.imported else shlex.join(trace.command)
    return f"To shrink it and find a workaround: aoti-minifier diagnose -o repro {program}"


def _graph_break(found: GraphBreak) -> Finding:
    remedy = remedies.for_break(found.reason)
    if found.runs_eager:
        title = "Graph break; the whole function runs uncompiled"
        return Finding("error", title, found.file, found.line, found.reason, remedy)
    return Finding("warning", "Graph break", found.file, found.line, found.reason, remedy)


def _recompiles(trace: Trace) -> Iterator[Finding]:
    """One finding for each cause in each function, the costliest first."""
    compiles = {compile.id: compile for compile in trace.compiles}
    groups: dict[object, list[tuple[Recompile, Compile]]] = {}
    for recompile in trace.recompiles:
        compile = compiles[recompile.compile_id]
        key = compile.file, compile.line, compile.function, guard_subject(recompile.reason)
        groups.setdefault(key, []).append((recompile, compile))
    for group in sorted(groups.values(), key=lambda group: -_seconds([c for _, c in group])):
        yield _recompile(*map(list, zip(*group, strict=True)))


def _recompile(recompiles: list[Recompile], compiles: list[Compile]) -> Finding:
    last = recompiles[-1]
    # The function is often a decorator's `wrapper`, so its module says more.
    name = ".".join(filter(None, [compiles[0].module, last.function]))
    done = sum(not recompile.hit_limit for recompile in recompiles)
    events = [f"recompiled {counted(done, 'time')}{_took(compiles)}"] * bool(done)
    limit = done < len(recompiles)
    events += ["hit the recompile limit; new cases run uncompiled"] * limit
    file, line, reason, remedy = last.file, last.line, last.reason, remedies.for_guard(last.reason)
    if size := guarded_size(reason):
        fixed = next((f for c in compiles for f in c.fixed_sizes if f.source == size), None)
        # A size that fails twice has not become dynamic, and marking it so would raise an error.
        remedy = remedies.for_size(reason, stays_static=bool(fixed or recompiles[1:]))
        if fixed:
            file, line = fixed.file, fixed.line
            reason = f"This line needs the value of {size}, so each new size compiles again."
    title = f"{name} {' and '.join(events)}"
    # Past the limit, the cost is the eager calls, which are not timed apart.
    time_us = None if limit else _seconds(compiles) * 1e6 or None
    return Finding("error" if limit else "warning", title, file, line, reason, remedy, time_us)


def _cache_bypasses(trace: Trace) -> Iterator[Finding]:
    groups: dict[str, list[Compile]] = {}
    for compile in trace.compiles:
        if compile.cache_bypass:
            groups.setdefault(compile.cache_bypass, []).append(compile)
    for reason, compiles in groups.items():
        title = f"{counted(len(compiles), 'compile')}{_took(compiles)} cannot be cached in full"
        place = _place(trace, compiles[0])
        time_us = _seconds(compiles) * 1e6 or None
        yield Finding("warning", title, *place, reason, remedies.for_bypass(reason), time_us)


def _place(trace: Trace, compile: Compile) -> tuple[str | None, int | None]:
    """The compiled function, unless that is a wrapper of torch's or of this toolkit's."""
    origins = (o for graph in trace.graphs if graph.compile_id == compile.id for o in graph.origins)
    frames = [origin.stack[0] for origin in itertools.islice(origins, 1)]
    frame = user_frame(
        [*frames, Frame(compile.file, compile.line or 0, "")] if compile.file else frames
    )
    return (frame.file, frame.line) if frame else (None, None)


def _seconds(compiles: Sequence[Compile]) -> float:
    return sum(compile.seconds or 0 for compile in compiles)


def _took(compiles: Sequence[Compile]) -> str:
    return f" ({words.duration(seconds * 1e6)})" if (seconds := _seconds(compiles)) else ""


def _outside(cost: account.Cost, trace: Trace) -> Finding:
    where = ", outside compiled graphs" if trace.compiles and cost.part != "overhead" else ""
    title = f"{cost.share:.0%} of the running time is {account.NAMES[cost.part]}{where}"
    reason, line = f"It took {words.duration(cost.time_us)}", cost.line
    if line is None or cost.part == "overhead":
        return Finding("cost", title, None, None, f"{reason}.", time_us=cost.time_us)
    reason += f", {line.time_us / cost.time_us:.0%} of that on this line."
    return Finding("cost", title, line.file, line.line, reason, time_us=cost.time_us)


def _hot_spots(trace: Trace, totals: Totals) -> Iterator[Finding]:
    """These have no remedy: whether a setting or a precision helps can only be measured."""
    if not totals.timed:
        return
    calls = [call for graph in trace.graphs for call in graph.calls]
    small = [call for call in calls if call.bound == "overhead"]
    if (share := sum(call.total_us for call in small) / totals.time_us) >= _MOSTLY_OVERHEAD:
        title = f"{share:.0%} of kernel time is in {counted(len(small), 'tiny call')}"
        reason = "Each moves so little data that launching it costs more than its work."
        yield Finding("cost", title, None, None, reason, time_us=share * totals.time_us)
    for total in totals.lines[:_HOT_SPOTS]:
        if total.share >= _NOTABLE:
            _, graph, call = total.parts[0]
            title = f"{total.share:.0%} of kernel time is on this line"
            reason = f"The largest call is {words.clip(call.kernel, 48)} ({graph.kind})"
            yield Finding("cost", title, *total.key, f"{reason}{_limit(call)}.", "", total.time_us)
    # A generated kernel spreads over many lines, so it can be large where none of them is.
    listed = {total.key for total in totals.lines[:_HOT_SPOTS]}
    for kernel in totals.kernels:
        _, graph, call = kernel.parts[0]
        if kernel.share < _NOTABLE or kernel.key[1] is None or not call.sources:
            continue
        source = call.sources[0]
        if (source.file, source.line) not in listed:
            title = f"{kernel.share:.0%} of kernel time is in one generated kernel"
            reason = f"It is {words.clip(call.kernel, 48)} ({graph.kind}){_limit(call)}."
            yield Finding("cost", title, source.file, source.line, reason, "", kernel.time_us)
            return


def _limit(call: Call) -> str:
    peaks = call.peaks
    if call.bound == "compute" and call.gflops_per_s:
        peak = f" (measured peak {peaks.gflops_per_s:.0f})" if peaks else ""
        return f", compute-bound at {call.gflops_per_s:.0f} GFLOP/s{peak}"
    if call.bound == "memory" and call.gb_per_s:
        peak = f" (measured peak {peaks.gb_per_s:.1f})" if peaks else ""
        return f", memory-bound at {call.gb_per_s:.1f} GB/s{peak}"
    if call.bound is None and peaks and call.flops is not None and call.bytes is not None:
        return ", far below this machine's peaks for compute and memory"
    return ", for which Inductor has no kernel of its own" if call.kind == "fallback" else ""
