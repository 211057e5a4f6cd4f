"""What differs between two graphs: in their operators, in their kernels, and in time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property

from ..._format.model import Call, Graph, Node
from ..._parsing.kernel_calls import unnumbered
from ..._parsing.operators import is_view, short_name
from .. import signatures
from .model import Change, GraphTime, How, Line, LineTime
from .pairing import pair
from .side import Side, code_of

_MOVERS = 3


@dataclass(eq=False)
class GraphSide:
    """One of the two graphs that are compared, with its trace."""

    side: Side
    graph: Graph

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def node_hashes(self) -> dict[str, int]:
        return signatures.node_hashes(self.graph)

    @cached_property
    def work(self) -> Counter[Hashable]:
        """Its operators, each with the text of its line."""
        nodes = (node for node in self.graph.nodes if node.origins and not is_view(node.op))
        return Counter((self.graph.kind, node.op, code_of(self.lines([node]))) for node in nodes)

    @cached_property
    def _loops(self) -> Counter[int]:
        calls = self.graph.calls
        return Counter(calls[s.call].code_line for s in self.graph.steps if s.call is not None)

    def loops(self, calls: Sequence[Call]) -> int:
        """One C++ kernel holds all the loops between two library calls, fused or not."""
        return sum(self._loops[call.code_line] if call.kind == "cpp" else 1 for call in calls)

    def lines(self, nodes: Sequence[Node]) -> tuple[Line, ...]:
        working = [node for node in nodes if not is_view(node.op)]
        return self.side.lines_of_nodes(self.graph, working or nodes)

    def nodes_of(self, calls: Sequence[Call]) -> list[Node]:
        names = dict.fromkeys(name for call in calls for name in call.nodes)
        return [self.nodes[name] for name in names if name in self.nodes]


def changes(before: GraphSide, after: GraphSide) -> Iterator[Change]:
    gone, new = _unpaired_operators(before, after)
    reported: tuple[set[str], set[str]] = set(), set()
    for old_calls, new_calls in _unpaired_calls(before, after):
        old_nodes = [node for node in before.nodes_of(old_calls) if node.name in gone]
        new_nodes = [node for node in after.nodes_of(new_calls) if node.name in new]
        reported[0].update(node.name for node in old_nodes)
        reported[1].update(node.name for node in new_nodes)
        is_work = bool(old_nodes or new_nodes)
        how: How = "changed" if is_work else "fused otherwise"
        if not (old_calls and new_calls) and (is_work or gone or new or not before.nodes):
            how = "added" if new_calls else "removed"
        counts = f"{len(old_calls)} -> {len(new_calls)} calls"
        if len(old_calls) == len(new_calls) and before.graph.steps and after.graph.steps:
            counts = f"{before.loops(old_calls)} -> {after.loops(new_calls)} loops"
        yield Change(
            subject="kernel",
            how=how,
            detail=_operators(old_nodes, new_nodes) or counts,
            graph=after.graph.id,
            before=tuple(unnumbered(call.kernel) for call in old_calls),
            after=tuple(unnumbered(call.kernel) for call in new_calls),
            lines_before=before.lines(old_nodes)
            if is_work
            else before.side.lines_of_calls(old_calls),
            lines_after=after.lines(new_nodes) if is_work else after.side.lines_of_calls(new_calls),
        )
    old_nodes = [node for node in gone.values() if node.name not in reported[0]]
    new_nodes = [node for node in new.values() if node.name not in reported[1]]
    # Views and saved inputs change with the work around them, which is already reported.
    if any(reported) and all(is_view(node.op) for node in (*old_nodes, *new_nodes)):
        return
    detail = _operators(old_nodes, new_nodes)
    if not (gone or new) and before.nodes and after.nodes:
        old_nodes, new_nodes = _rewired(before, after), _rewired(after, before)
        detail = "the same operators, on other operands"
    if old_nodes or new_nodes:
        yield Change(
            subject="operators",
            how="changed",
            detail=detail,
            graph=after.graph.id,
            lines_before=before.lines(old_nodes),
            lines_after=after.lines(new_nodes),
        )
    elif reordered := _reordered(before.graph.calls, after.graph.calls):
        yield Change(
            subject="kernel",
            how="reordered",
            detail=f"{reordered[1].kernel} now runs where {reordered[0].kernel} did",
            graph=after.graph.id,
            lines_before=before.side.lines_of_calls(reordered[:1]),
            lines_after=after.side.lines_of_calls(reordered[1:]),
        )


def time(before: GraphSide, after: GraphSide) -> GraphTime | None:
    """None unless both were timed."""
    if not all(one.graph.runs and one.graph.total_us for one in (before, after)):
        return None
    moved = list(_line_times(_time_by_line(before), _time_by_line(after)))
    totals = [one.graph.total_us / one.graph.runs for one in (before, after)]
    # First the lines that changed in the same direction as the total.
    moved.sort(key=lambda item: item.after_us - item.before_us, reverse=totals[1] > totals[0])
    old, new = _range(before.graph), _range(after.graph)
    # An older trace has only its mean.
    lows, highs = zip(old or (totals[0],) * 2, new or (totals[1],) * 2, strict=True)
    movers, noise = tuple(moved[:_MOVERS]), max(lows) <= min(highs)
    return GraphTime(after.graph.id, totals[0], totals[1], movers, old, new, noise)


def _time_by_line(one: GraphSide) -> dict[str, tuple[Line, float]]:
    """By the line's text, in the order of the source."""
    found: dict[str, tuple[Line, float]] = {}
    for call in one.graph.calls:
        for source in call.sources:
            (line,) = one.side.lines(source.file, source.line)
            key = code_of([line])[0] or line.name
            earlier = found[key][1] if key in found else 0.0
            found[key] = line, earlier + source.share * call.total_us / one.graph.runs
    return dict(sorted(found.items(), key=lambda item: (item[1][0].file, item[1][0].line or 0)))


def _line_times(
    old: dict[str, tuple[Line, float]], new: dict[str, tuple[Line, float]]
) -> Iterator[LineTime]:
    """A line that was edited is the one that stands between the same two unchanged lines."""
    was = {key: key for key in new if key in old}
    keys = list(old), list(new)
    for _, start, end, new_start, new_end in SequenceMatcher(None, *keys, False).get_opcodes():
        gone = [key for key in keys[0][start:end] if key not in new]
        added = [key for key in keys[1][new_start:new_end] if key not in old]
        if len(gone) == len(added):
            was.update(zip(added, gone, strict=True))
            continue
        for key in added:
            for close in get_close_matches(key, gone, n=1):
                was[key] = close
                gone.remove(close)
    for key, (line, time_us) in new.items():
        yield LineTime(line, old[was[key]][1] if key in was else 0.0, time_us)
    kept = set(was.values())
    yield from (LineTime(*entry, 0.0) for key, entry in old.items() if key not in kept)


def _range(graph: Graph) -> tuple[float, float] | None:
    mean = graph.total_us / graph.runs
    return graph.spread and (mean * graph.spread[0], mean * graph.spread[1])


def _unpaired_operators(
    before: GraphSide, after: GraphSide
) -> tuple[dict[str, Node], dict[str, Node]]:
    if not (before.nodes and after.nodes):
        return {}, {}
    # Of several equal operators, the one to blame is on the line whose text has changed.
    _, gone, new = pair(
        [(before, node) for node in before.graph.nodes],
        [(after, node) for node in after.graph.nodes],
        lambda item: (signatures.operator(item[1]), code_of(item[0].lines([item[1]]))),
        lambda item: signatures.operator(item[1]),
    )
    return {node.name: node for _, node in gone}, {node.name: node for _, node in new}


def _unpaired_calls(before: GraphSide, after: GraphSide) -> Iterator[tuple[list[Call], list[Call]]]:
    """Runs of calls that only one has, each with what the other has in its place."""
    # In an imported trace, a call's nodes are too imprecise to compare.
    by_nodes = not (before.side.trace.imported or after.side.trace.imported)

    def key_of(one: GraphSide, call: Call) -> Hashable:
        nodes = (node for node in one.nodes_of([call]) if by_nodes and not is_view(node.op))
        operators = tuple(sorted(map(signatures.operator, nodes)))
        return signatures.kernel(call.kernel), operators, by_nodes and one.loops([call])

    old, new = ([key_of(p, call) for call in p.graph.calls] for p in (before, after))
    if old == new:
        return
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    spare = Counter(old) - Counter(new), Counter(new) - Counter(old)

    def unpaired(index: int, one: GraphSide, start: int, end: int) -> list[Call]:
        """Calls that have only moved are left out."""
        calls = []
        for key, call in zip((old, new)[index][start:end], one.graph.calls[start:end], strict=True):
            if spare[index][key] > 0:
                spare[index][key] -= 1
                calls.append(call)
        return calls

    for tag, old_start, old_end, new_start, new_end in blocks:
        if tag == "equal":
            continue
        gone, added = (
            unpaired(0, before, old_start, old_end),
            unpaired(1, after, new_start, new_end),
        )
        if [unnumbered(c.kernel) for c in gone] == [unnumbered(c.kernel) for c in added]:
            yield from (([one], [other]) for one, other in zip(gone, added, strict=True))
        else:
            yield gone, added


def _rewired(one: GraphSide, other: GraphSide) -> list[Node]:
    """The first nodes that are computed from other values than in `other`."""
    known = set(other.node_hashes.values())
    unknown = {name for name, number in one.node_hashes.items() if number not in known}
    return [n for n in one.graph.nodes if n.name in unknown and unknown.isdisjoint(n.inputs)]


def _reordered(old: Sequence[Call], new: Sequence[Call]) -> tuple[Call, Call] | None:
    names = [[signatures.kernel(call.kernel) for call in calls] for calls in (old, new)]
    if names[0] == names[1] or sorted(names[0]) != sorted(names[1]):
        return None
    return next((old[i], new[i]) for i in range(len(old)) if names[0][i] != names[1][i])


def _operators(old: Sequence[Node], new: Sequence[Node]) -> str:
    old, new = ([n for n in nodes if not is_view(n.op)] or nodes for nodes in (old, new))
    names = [", ".join(dict.fromkeys(short_name(n.op) for n in nodes)) for nodes in (old, new)]
    if not (old and new):
        return f"+ {names[1]}" if new else f"- {names[0]}" if old else ""
    if names[0] == names[1]:
        field = "value" if old[0].value != new[0].value else "arguments"
        names = [f"{short_name(n.op)} {getattr(n, field)}" for n in (old[0], new[0])]
    return " -> ".join(names)
