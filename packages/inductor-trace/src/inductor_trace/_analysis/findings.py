"""What to fix first: what did not compile, then what compiles too often, then what is slow."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from .._common.text import counted
from .._format import words
from .._format.model import Failure, GraphBreak, Recompile, Trace
from .._parsing.messages import GuardKind, guard_kind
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


def findings(trace: Trace, totals: Totals, ranks: Sequence[Difference]) -> list[Finding]:
    diverging = [
        Finding("error" if d.can_hang else "warning", d.title, d.file, d.line, d.reason, d.remedy)
        for d in ranks
    ]
    failures = [
        Finding("error", f"Compile failed ({f.error})", f.file, f.line, f.reason, _minify(trace, f))
        for f in trace.failures
    ]
    breaks = [_graph_break(found) for found in trace.graph_breaks]
    found = [
        *diverging,
        *dict.fromkeys(failures),
        *_recompiles(trace),
        *breaks,
        *_hot_spots(trace, totals),
    ]
    return sorted(found, key=lambda item: ("error", "warning", "cost").index(item.severity))


def why_no_times(trace: Trace, totals: Totals) -> str | None:
    """Why a trace has no kernels or no times, if it has none."""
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
    """Only a failure inside Inductor has a graph to shrink."""
    if not any(graph.failed and graph.compile_id == failure.compile_id for graph in trace.graphs):
        return ""
    program = "SCRIPT" if trace.imported else shlex.join(trace.command)
    return f"To shrink it to a few operators: aoti-minifier watch -o repro {program}"


def _graph_break(found: GraphBreak) -> Finding:
    remedy = found.hints[0] if found.hints else ""
    if found.runs_eager:
        title = "Graph break; the whole function runs uncompiled"
        return Finding("error", title, found.file, found.line, found.reason, remedy)
    return Finding("warning", "Graph break", found.file, found.line, found.reason, remedy)


def _recompiles(trace: Trace) -> Iterator[Finding]:
    compiles = {compile.id: compile for compile in trace.compiles}
    groups: dict[object, list[Recompile]] = {}
    for recompile in trace.recompiles:
        compile = compiles[recompile.compile_id]
        groups.setdefault((compile.file, compile.line, compile.function), []).append(recompile)

    def seconds(group: list[Recompile]) -> float:
        return sum(compiles[recompile.compile_id].seconds or 0 for recompile in group)

    for group in sorted(groups.values(), key=seconds, reverse=True):
        last = group[-1]
        times = counted(sum(not recompile.hit_limit for recompile in group), "time")
        # The function is often a decorator's `wrapper`, so its module says more.
        module = compiles[group[0].compile_id].module
        title = f"{module + '.' if module else ''}{last.function} recompiled {times}"
        if seconds(group):
            title += f" ({words.duration(seconds(group) * 1e6)})"
        limit = any(recompile.hit_limit for recompile in group)
        if limit:
            title += " and hit the limit; new cases run uncompiled"
        severity: Literal["error", "warning"] = "error" if limit else "warning"
        remedy = _GUARD_REMEDIES.get(guard_kind(last.reason), "")
        yield Finding(severity, title, last.file, last.line, last.reason, remedy)


_GUARD_REMEDIES: dict[GuardKind | None, str] = {
    "shape": "Pad to a few fixed sizes, or mark the dimension dynamic before the first call.",
    "mode": "Each grad, autocast and training mode needs its own compile; use few of them.",
    "dtype": "Convert the input before the call.",
    "constant": "This value is compiled in as a constant; pass it as a tensor, or keep it fixed.",
}


def _hot_spots(trace: Trace, totals: Totals) -> Iterator[Finding]:
    if not totals.timed:
        return
    calls = [call for graph in trace.graphs for call in graph.calls]
    small = [call for call in calls if call.bound == "overhead"]
    if (share := sum(call.total_us for call in small) / totals.time_us) >= _MOSTLY_OVERHEAD:
        title = f"{share:.0%} of kernel time is in {counted(len(small), 'tiny call')}"
        reason = "Each moves so little data that launching it costs more than its work."
        remedy = 'Use larger batches, or mode="reduce-overhead" on a GPU.'
        yield Finding("cost", title, None, None, reason, remedy)
    for total in totals.lines[:_HOT_SPOTS]:
        if total.share >= _NOTABLE:
            _, graph, call = total.parts[0]
            title = f"{total.share:.0%} of kernel time is on this line"
            reason = f"The largest call is {words.clip(call.kernel, 48)} ({graph.kind})"
            if call.bound == "compute" and call.gflops_per_s:
                reason += f", compute-bound at {call.gflops_per_s:.0f} GFLOP/s."
            elif call.bound == "memory" and call.gb_per_s:
                reason += f", memory-bound at {call.gb_per_s:.1f} GB/s."
            else:
                reason += "."
            remedy = _COST_REMEDIES.get((call.kind == "extern", call.bound), "")
            if call.kind == "fallback" and call.flops is None:
                remedy = "Inductor falls back for this operator; simpler ones could be fused."
            yield Finding("cost", title, *total.key, reason, remedy)
    # A generated kernel spreads over many lines, so it can be large where none of them is.
    listed = {total.key for total in totals.lines[:_HOT_SPOTS]}
    for kernel in totals.kernels:
        _, graph, call = kernel.parts[0]
        if kernel.share < _NOTABLE or kernel.bound != "memory" or not call.sources:
            continue
        source = call.sources[0]
        if (source.file, source.line) not in listed:
            title = f"{kernel.share:.0%} of kernel time is in a memory-bound kernel"
            reason = (
                f"{words.clip(call.kernel, 48)} ({graph.kind}) moves "
                f"{words.size(call.bytes or 0)} a call at {kernel.gb_per_s or 0:.1f} GB/s."
            )
            remedy = _COST_REMEDIES[call.kind == "extern", "memory"]
            yield Finding("cost", title, source.file, source.line, reason, remedy)
            return


# By whether the call goes to a library, and by what limits it.
_COST_REMEDIES: dict[tuple[bool, str | None], str] = {
    (True, "compute"): 'Try a lower precision, or mode="max-autotune".',
    (True, "memory"): "Reading the weights dominates; use larger batches or smaller weights.",
    (False, "memory"): "Move fewer bytes: a smaller dtype, or fewer copies and layout changes.",
}
