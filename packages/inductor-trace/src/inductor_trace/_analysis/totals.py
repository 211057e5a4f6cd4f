"""Sum the calls of a trace by kernel, by source line and by module."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from .._format import words
from .._format.model import Bound, Call, Graph, Trace, Unfused, giga_rate

Unit = Literal["time", "bytes moved", "number of calls"]
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Total(Generic[Key]):
    """In a timed trace, sums over all timed runs; otherwise over one run of each graph."""

    key: Key
    time_us: float = 0.0
    bytes: float | None = 0.0
    flops: float | None = 0.0
    cost: float = 0.0
    """What rows are ranked by: see `Totals.unit`."""
    share: float = 0.0
    parts: list[tuple[float, Graph, Call]] = field(default_factory=list)
    """The calls with their costs, the largest first."""

    @property
    def gb_per_s(self) -> float | None:
        return giga_rate(self.bytes, self.time_us)

    @property
    def gflops_per_s(self) -> float | None:
        return giga_rate(self.flops, self.time_us)

    @property
    def bound(self) -> Bound | None:
        """The bound of the calls that have most of the cost."""
        costs: dict[Bound | None, float] = {}
        for cost, _, call in self.parts:
            costs[call.bound] = costs.get(call.bound, 0.0) + cost
        return max(costs, key=costs.__getitem__)

    def share_of(self, kind: str) -> float:
        part = sum(cost for cost, graph, _ in self.parts if graph.kind == kind)
        return part / self.cost if self.cost else 0.0


@dataclass
class UnfusedGroup:
    """The unfused pairs that have the same two lines and the same cause."""

    graph: Graph
    example: Unfused
    count: int = 0
    bytes: int = 0


class Totals:
    def __init__(self, trace: Trace) -> None:
        self._calls = [(graph, call) for graph in trace.graphs for call in graph.calls]
        self.time_us = sum(call.total_us for _, call in self._calls)
        self.timed = self.time_us > 0
        sized = any(call.bytes is not None for _, call in self._calls)
        self.unit: Unit = "time" if self.timed else "bytes moved" if sized else "number of calls"
        """What costs are measured in: the best that the trace has."""
        self.whole = sum(self.cost(call) for _, call in self._calls)
        # After a graph break, paths start at another module, and `fc` may be another `fc`.
        self._several_roots = len({g.root_module for g in trace.graphs if g.calls}) > 1
        self.kernels = self._sum(_by_kernel)
        self.lines = self._sum(lambda _, c: (((s.file, s.line), s.share) for s in c.sources))
        self.modules = self._sum(self._by_enclosing_modules)
        self.layers = self._sum(self._by_folded_module)
        self.unfused_groups = _unfused_groups(trace)

    def cost(self, call: Call) -> float:
        if self.timed:
            return call.total_us
        return call.bytes or 0 if self.unit == "bytes moved" else 1

    def format_cost(self, cost: float) -> str:
        if self.timed:
            return words.duration(cost)
        return words.size(cost) if self.unit == "bytes moved" else f"{round(cost, 1):g}"

    def module_name(self, graph: Graph, path: str | None) -> str:
        if not path:
            return graph.root_module or "(no module)"
        return f"{graph.root_module}.{path}" if self._several_roots and graph.root_module else path

    def _by_enclosing_modules(self, graph: Graph, call: Call) -> Iterator[tuple[str, float]]:
        for path, share in call.modules.items():
            parts = path.split(".") if path else []
            for count in range(len(parts) + 1):
                yield self.module_name(graph, ".".join(parts[:count])), share

    def _by_folded_module(self, graph: Graph, call: Call) -> Iterator[tuple[str, float]]:
        for path, share in call.modules.items():
            yield re.sub(r"(?<=\.)\d+(?=\.|$)", "*", self.module_name(graph, path)), share

    def _sum(self, split: Callable[[Graph, Call], Iterable[tuple[Key, float]]]) -> list[Total[Key]]:
        totals: dict[Key, Total[Key]] = {}
        for graph, call in self._calls:
            shares: dict[Key, float] = {}
            for key, share in split(graph, call):
                shares[key] = shares.get(key, 0.0) + share
            for key, share in shares.items():
                total = totals.setdefault(key, Total(key))
                times = share * (call.runs if self.timed else 1)
                total.time_us += share * call.total_us
                total.bytes = _add(total.bytes, call.bytes, times)
                total.flops = _add(total.flops, call.flops, times)
                total.cost += share * self.cost(call)
                total.parts.append((share * self.cost(call), graph, call))
        for total in totals.values():
            total.share = total.cost / self.whole if self.whole else 0.0
            total.parts.sort(key=lambda part: -part[0])
        return sorted(totals.values(), key=lambda total: -total.cost)


def _by_kernel(graph: Graph, call: Call) -> list[tuple[tuple[str, str | None], float]]:
    # Generated kernels are numbered from 0 in each graph, so a name alone does not identify one.
    return [((call.kernel, None if call.kind in ("extern", "fallback") else graph.id), 1.0)]


def _add(total: float | None, amount: int | None, times: float) -> float | None:
    return None if total is None or amount is None else total + amount * times


def _unfused_groups(trace: Trace) -> list[UnfusedGroup]:
    groups: dict[object, UnfusedGroup] = {}
    for graph in trace.graphs:
        for pair in graph.unfused:
            ends = (pair.first_source, pair.second_source)
            key = (graph.kind, pair.cause, *((s.file, s.line) if s else None for s in ends))
            group = groups.setdefault(key, UnfusedGroup(graph, pair))
            group.count += 1
            group.bytes += pair.bytes or 0
            if (pair.bytes or 0) > (group.example.bytes or 0):
                group.graph, group.example = graph, pair
    return sorted(groups.values(), key=lambda group: -group.bytes)


def compile_phases(trace: Trace) -> list[tuple[str, float]]:
    """Seconds by phase, the longest first."""
    seconds: dict[str, float] = {}
    for compile in trace.compiles:
        for phase, time in compile.phases.items():
            seconds[phase] = seconds.get(phase, 0.0) + time
    return sorted(seconds.items(), key=lambda item: -item[1])
