"""Compare two traces."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from ..._common.text import counted
from ..._format.gaps import why_incomplete
from ..._format.model import Failure, Graph, GraphBreak, Recompile
from ..._format.storage import TraceError
from ..._format.words import duration
from .. import signatures
from . import graphs
from .graphs import GraphSide
from .measures import judge, measures, noise
from .model import Change, Diff, GraphTime, How, Subject, Thresholds
from .pairing import Pairing, pair
from .side import Side, code_of

# Graphs of different functions are paired if they share this much of their operators.
_MIN_SIMILARITY = 0.5

Event = GraphBreak | Recompile | Failure


def compare(before: Side, after: Side, thresholds: Thresholds) -> Diff:
    """A time or a size counts as changed only if it has a threshold, and has moved by more."""
    pairs, gone, new = _pair_graphs(before, after)
    changes = [
        *_events("failure", before, after, before.trace.failures, after.trace.failures),
        *_events("graph break", before, after, before.trace.graph_breaks, after.trace.graph_breaks),
        *_events("recompile", before, after, before.trace.recompiles, after.trace.recompiles),
        *dict.fromkeys(_settings(before, after, pairs)),
        *(_whole_graph(item, "removed") for item in gone),
        *(_whole_graph(item, "added") for item in new),
        *(change for both in pairs for change in graphs.changes(*both)),
    ]
    times = list(_times(pairs, gone, new))
    sides = (("The first", before.trace), ("The second", after.trace))
    notes = [
        f"{name} trace lacks {gap.part}: {gap.reason}"
        for name, trace in sides
        for gap in trace.gaps
    ]
    incomplete = [
        f"{name} trace is incomplete: {reason}"
        for name, trace in sides
        for reason in why_incomplete(trace, measures=thresholds.needs())
    ]
    untimed, noisy = [], []
    if (time_threshold := thresholds.time_threshold) is not None:
        if not times and pairs:
            raise TraceError("a time threshold needs two traces that were recorded with --profile")
        moved = [time for time in times if abs(time.percent) > time_threshold]
        changes += [_time(time) for time in moved if not _doubt(time)]
        noisy = list(filter(None, map(_doubt, moved)))
        untimed = [
            f"{other.graph.id} was timed in only one of the traces"
            for one, other in pairs
            if bool(one.graph.total_us) != bool(other.graph.total_us)
        ] or ([] if times else ["the traces have no graph in common"])
    whole = list(measures(before, after))
    changed, missing, unsure = judge(whole, thresholds, before, after)
    return Diff(
        changes=_grouped([*changes, *changed]),
        times=tuple(times),
        notes=tuple(notes),
        incomplete=tuple(incomplete),
        untimed=(*untimed, *missing),
        noisy=(*noisy, *unsure),
        measures=tuple(whole),
    )


def compare_graphs(before: Side, one: Graph, after: Side, other: Graph) -> Diff:
    both = GraphSide(before, one), GraphSide(after, other)
    return Diff(_grouped(graphs.changes(*both)), tuple(filter(None, [graphs.time(*both)])), ())


def _pair_graphs(before: Side, after: Side) -> Pairing[GraphSide]:
    def function(item: GraphSide) -> Hashable:
        compile = item.side.compile_of(item.graph)
        return item.graph.kind, compile.function

    def exact(item: GraphSide) -> Hashable:
        return signatures.signature(item.graph)

    def kernels(item: GraphSide) -> Hashable:
        return function(item), tuple(signatures.kernel(c.kernel) for c in item.graph.calls)

    # Of graphs that are equally alike, those that ran most are paired.
    old, new = (
        [GraphSide(side, graph) for graph in sorted(side.trace.graphs, key=lambda g: -g.runs)]
        for side in (before, after)
    )
    pairs, old, new = pair(old, new, exact, kernels)
    counts = {item: Counter(node.op for node in item.graph.nodes) for item in (*old, *new)}

    def similarity(one: GraphSide, other: GraphSide) -> float:
        shared = (counts[one] & counts[other]).total()
        whole = max(counts[one].total(), counts[other].total(), 1)
        return shared / whole + _MIN_SIMILARITY * (function(one) == function(other))

    scored = [(similarity(a, b), a, b) for a in old for b in new if a.graph.kind == b.graph.kind]
    for score, one, other in sorted(scored, key=lambda item: -item[0]):
        if score >= _MIN_SIMILARITY and one in old and other in new:
            pairs.append((one, other))
            old.remove(one)
            new.remove(other)
    order = {graph.id: index for index, graph in enumerate(after.trace.graphs)}
    return Pairing(sorted(pairs, key=lambda both: order[both[1].graph.id]), old, new)


def _times(
    pairs: Sequence[tuple[GraphSide, GraphSide]],
    gone: Sequence[GraphSide],
    new: Sequence[GraphSide],
) -> Iterator[GraphTime]:
    """A graph break that comes, goes or moves makes a graph quicker or slower, but not the run."""
    timed = [(one, other, time) for one, other in pairs if (time := graphs.time(one, other))]
    if not timed:
        return
    lost = set().union(*(item.work for item in gone), *(a.work - b.work for a, b in pairs))
    gained = set().union(*(item.work for item in new), *(b.work - a.work for a, b in pairs))
    for one, other, time in timed:
        if not gained.isdisjoint(one.work - other.work):
            yield replace(time, caveat="work has moved to another graph")
        elif not lost.isdisjoint(other.work - one.work):
            yield replace(time, caveat="work has moved here from another graph")
        else:
            yield time


def _doubt(time: GraphTime) -> str | None:
    if time.caveat:
        change = f"{time.graph} differs by {time.percent:+.0f}%"
        return f"{change}, but {time.caveat}; compare the steps with --step-threshold"
    return noise(time.graph, time.percent) if time.within_noise else None


def _events(
    subject: Subject, before: Side, after: Side, old: Sequence[Event], new: Sequence[Event]
) -> Iterator[Change]:
    sides = [[(side, event) for event in events] for side, events in ((before, old), (after, new))]
    # Without a line's text, an event that has moved cannot be told from another of its kind.
    has_code = all(any(code_of(s.lines(e.file, e.line))) for found in sides for s, e in found)

    def key_of(item: tuple[Side, Event]) -> Hashable:
        side, event = item
        code = code_of(side.lines(event.file, event.line)) if has_code else None
        return signatures.message(event.reason), code

    _, gone, added = pair(sides[0], sides[1], key_of)
    for _, event in added:
        lines = after.lines(event.file, event.line)
        yield Change(subject=subject, how="added", detail=event.reason, lines_after=lines)
    for _, event in gone:
        lines = before.lines(event.file, event.line)
        yield Change(subject=subject, how="removed", detail=event.reason, lines_before=lines)


def _settings(
    before: Side, after: Side, pairs: Iterable[tuple[GraphSide, GraphSide]]
) -> Iterator[Change]:
    def about(side: Side) -> dict[str, str]:
        versions = sorted({process.torch for process in side.trace.processes if process.torch})
        return {"ranks": str(side.ranks or 1)} | (
            {"torch": ", ".join(versions)} if versions else {}
        )

    def in_force(item: GraphSide) -> dict[str, str]:
        return item.side.settings(item.graph.compile_id) | item.graph.settings

    yield from setting_changes(about(before), about(after))
    for one, other in pairs:
        yield from setting_changes(in_force(one), in_force(other))


def setting_changes(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Change]:
    for name, value in new.items():
        if name in old and signatures.value(old[name]) != signatures.value(value):
            yield Change(
                subject="setting", how="changed", detail=name, before=(old[name],), after=(value,)
            )


def _whole_graph(item: GraphSide, how: How) -> Change:
    side, graph = item.side, item.graph
    compile = side.compile_of(graph)
    lines = side.lines_of_calls(graph.calls)[:3] or side.lines(compile.file, compile.line)
    kernels = tuple(call.kernel for call in graph.calls)
    detail = f"{counted(len(kernels), 'kernel call')} for {compile.function or graph.id}"
    change = Change(subject="graph", how=how, detail=detail, graph=graph.id)
    if how == "added":
        return replace(change, after=kernels, lines_after=lines)
    return replace(change, before=kernels, lines_before=lines)


def _time(time: GraphTime) -> Change:
    return Change(
        subject="time",
        how="slower" if time.percent > 0 else "faster",
        detail=f"{time.percent:+.0f}% a run",
        graph=time.graph,
        before=(duration(time.before_us),),
        after=(duration(time.after_us),),
        lines_after=tuple(item.line for item in time.lines[:1]),
    )


def _grouped(changes: Iterable[Change]) -> tuple[Change, ...]:
    return tuple(replace(change, count=count) for change, count in Counter(changes).items())
