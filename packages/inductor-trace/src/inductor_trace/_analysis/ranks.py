"""The ranks of a job: what they share is shown once, and where they diverge is reported."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from .._common.text import counted
from .._format.model import Call, Compile, Graph, Trace
from .._parsing.kernel_calls import library_operator
from . import signatures

T = TypeVar("T")
# Sends and receives are left out, since they differ between ranks by design.
_COLLECTIVE = re.compile(r"all_?(reduce|gather|to_?all)|reduce_scatter|broadcast")
_MOST_RANKS = 10**6


class Difference(Struct, frozen=True):
    kind: Literal["collectives", "graphs", "recompiles", "cache"]
    ranks: tuple[int, ...]
    title: str
    file: str | None
    line: int | None
    reason: str
    remedy: str = ""

    @property
    def can_hang(self) -> bool:
        return self.kind == "collectives"


class _Collective(NamedTuple):
    operator: str
    value: str
    """Its dtype and shape, if every rank must have the same."""
    call: Call

    def __str__(self) -> str:
        return f"{self.operator} of {self.value}" if self.value else self.operator


class Ranks:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._all = sorted({c.rank for c in trace.compiles} | {g.rank for g in trace.graphs})
        self._groups: list[list[Graph]] = []
        self._group_of: dict[str, list[Graph]] = {}
        self.deduplicated = trace
        """The trace with only the lowest rank's copy of each graph and compile."""
        self.note: str | None = None
        self.differences = list(self._absent())
        if len(self._all) > 1:
            self._groups = _across_ranks(trace.graphs, lambda g: g.rank, signatures.signature)
            self._group_of = {graph.id: group for group in self._groups for graph in group}
            self.deduplicated = self._merged()
            self.differences += [*self._collectives(), *self._graphs()]
            self.differences += [*self._recompiles(), *self._cache()]
            agree = "" if self.differences else " that agree"
            self.note = (
                f"{len(self._all)} ranks{agree}. Equal graphs are shown once, "
                "with the figures of their lowest rank."
            )

    def of_graph(self, graph: Graph) -> str | None:
        group = self._group_of.get(graph.id)
        return format_ranks(other.rank for other in group) if group else None

    def _merged(self) -> Trace:
        trace = self._trace

        def shown(compile: Compile) -> list[str]:
            return [self._group_of[name][0].id for name in compile.graphs]

        def key_of(compile: Compile) -> Hashable:
            events = (compile.recompile, compile.failure)
            reasons = tuple(event and signatures.message(event.reason) for event in events)
            return compile.file, compile.line, compile.function, reasons, tuple(shown(compile))

        compiles = [group[0] for group in _across_ranks(trace.compiles, lambda c: c.rank, key_of)]
        return replace(
            trace,
            graphs=tuple(group[0] for group in self._groups),
            compiles=tuple(replace(compile, graphs=shown(compile)) for compile in compiles),
            recompiles=tuple(compile.recompile for compile in compiles if compile.recompile),
            failures=tuple(compile.failure for compile in compiles if compile.failure),
        )

    def _absent(self) -> Iterator[Difference]:
        size = max((process.world_size or 0 for process in self._trace.processes), default=0)
        if self._all and (absent := set(range(min(size, _MOST_RANKS))) - set(self._all)):
            reason = "Such a rank compiled nothing, or wrote to a folder on another machine."
            title = f"The trace has nothing from {format_ranks(absent)}"
            yield Difference("graphs", tuple(sorted(absent)), title, None, None, reason)

    def _collectives(self) -> Iterator[Difference]:
        """The first place at which the ranks' compiled collectives diverge."""
        orders: dict[int, list[_Collective]] = {rank: [] for rank in self._all}
        seen = set()
        compiles = {compile.id: compile for compile in self._trace.compiles}
        for graph in self._trace.graphs:
            found = list(_collectives_of(graph))
            # A recompile takes the place of the earlier graph, and does not run after it.
            compile = compiles.get(graph.compile_id)
            frame = (compile.file, compile.line) if compile and compile.file else graph.id
            key = graph.rank, graph.kind, frame, tuple(item.operator for item in found)
            if key not in seen:
                seen.add(key)
                orders[graph.rank] += found
        for number, step in enumerate(itertools.zip_longest(*orders.values()), 1):
            groups = _ranks_by_value(
                {r: str(s) if s else "none" for r, s in zip(orders, step, strict=True)}
            )
            if len(groups) > 1:
                odd = min(reversed(groups.values()), key=len)
                own = step[self._all.index(odd[0])] or next(filter(None, step))
                yield Difference(
                    "collectives",
                    tuple(odd),
                    "The ranks differ in their order of collectives",
                    *_place(own.call),
                    f"Collective {number} is "
                    + "; ".join(
                        f"{name} on {format_ranks(ranks)}" for name, ranks in groups.items()
                    ),
                    "Ranks that wait in different collectives hang.",
                )
                return

    def _graphs(self) -> Iterator[Difference]:
        compiles = {compile.id: compile for compile in self._trace.compiles}
        reported = set()
        for group in self._groups:
            graph, ranks = group[0], tuple(graph.rank for graph in group)
            compile = compiles.get(graph.compile_id) or Compile(id="")
            frame = compile.file, compile.line, compile.function
            if len(ranks) == len(self._all) or frame in reported:
                continue
            reported.add(frame)
            others = [
                other
                for other in self._trace.graphs
                if (other.kind, other.rank in ranks) == (graph.kind, False)
                and (at := compiles.get(other.compile_id))
                and (at.file, at.line, at.function) == frame
            ]
            place, what = _first_difference(graph, others[0]) if others else (None, "")
            yield Difference(
                "graphs",
                ranks,
                f"The ranks differ in their graphs of {compile.function or graph.id}",
                *(place or (compile.file, compile.line)),
                f"{graph.id} is compiled only on {format_ranks(ranks)}{what}.",
            )

    def _recompiles(self) -> Iterator[Difference]:
        frames: dict[Hashable, list[Compile]] = defaultdict(list)
        for compile in self._trace.compiles:
            if compile.recompile:
                frames[compile.file, compile.line, compile.function].append(compile)
        for compiles in frames.values():
            counts = Counter(compile.rank for compile in compiles)
            groups = _ranks_by_value({rank: counts[rank] for rank in self._all})
            if len(groups) > 1:
                ranks = groups[max(groups)]
                last = [c.recompile for c in compiles if c.rank == ranks[0] and c.recompile][-1]
                listed = "; ".join(
                    f"{count} on {format_ranks(found)}" for count, found in groups.items()
                )
                yield Difference(
                    "recompiles",
                    tuple(ranks),
                    f"The ranks differ in their recompiles of {last.function}",
                    last.file,
                    last.line,
                    f"{listed}: {last.reason}",
                    "The others wait while one compiles, and a collective may time out.",
                )

    def _cache(self) -> Iterator[Difference]:
        mixed = [group for group in self._groups if {True, False} <= {g.cached for g in group}]
        if mixed:
            hit, missed = ([g.rank for g in mixed[0] if g.cached is it] for it in (True, False))
            more = f" (and {counted(len(mixed) - 1, 'more graph')})" if len(mixed) > 1 else ""
            yield Difference(
                "cache",
                tuple(missed),
                "The ranks differ in their cache hits",
                *(_place(mixed[0][0].calls[0]) if mixed[0][0].calls else (None, None)),
                f"{mixed[0][0].id} came from the cache on {format_ranks(hit)} but was compiled on "
                f"{format_ranks(missed)}{more}.",
                "The others wait while one compiles, and a collective may time out.",
            )


def format_ranks(ranks: Iterable[int]) -> str:
    """For example, `rank 3` or `ranks 0-2, 5`."""
    numbers = sorted(set(ranks))
    runs = (
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])
    )
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' if len(numbers) > 1 else ''} {text}"


def _across_ranks(
    items: Iterable[T], rank: Callable[[T], int], key_of: Callable[[T], Hashable]
) -> list[list[T]]:
    """Groups of items with equal keys. A group has at most one item of each rank."""
    seen: Counter[Hashable] = Counter()
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        key = key_of(item)
        seen[rank(item), key] += 1
        groups.setdefault((key, seen[rank(item), key]), []).append(item)
    return list(groups.values())


def _ranks_by_value(values: Mapping[int, T]) -> dict[T, list[int]]:
    groups: dict[T, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return groups


def _collectives_of(graph: Graph) -> Iterator[_Collective]:
    values = {node.name: node.value for node in graph.nodes}
    for call in graph.calls:
        name = (library_operator(call.kernel) or "").removeprefix("_c10d_functional_")
        if _COLLECTIVE.search(name) and ("c10d" in call.kernel or "dtensor" in call.kernel):
            # Only these must have the same size on every rank.
            sized = name.startswith(("all_reduce", "broadcast")) and call.nodes
            value = values.get(call.nodes[-1], "") if sized else ""
            yield _Collective(name, "" if "s" in value else value, call)


def _place(call: Call) -> tuple[str | None, int | None]:
    return (call.sources[0].file, call.sources[0].line) if call.sources else (None, None)


def _first_difference(graph: Graph, other: Graph) -> tuple[tuple[str, int] | None, str]:
    own, theirs = signatures.node_hashes(graph), set(signatures.node_hashes(other).values())
    for node in graph.nodes:
        if node.origins and own[node.name] not in theirs:
            frame = graph.origins[node.origins[0]].stack[-1]
            return (
                frame.file,
                frame.line,
            ), f"; it diverges from {other.id} at {node.op} {node.value}"
    return None, ""
