"""Which nodes each call computes, from the best evidence that a log has for it.

In order: torch's provenance maps, the comments in the code, a library call's name, and at last the
flow of data, which leaves a node only the kernels between the calls that it follows and feeds.
"""

from __future__ import annotations

import bisect
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from .._format.model import Call, Node, Origin
from .._parsing import source_lines
from .._parsing.kernel_calls import library_operator
from .._parsing.operators import ARITHMETIC, WEIGHTS, is_view, short_name
from .._parsing.printed_graph import Statement
from .code import Site
from .nodes import Nodes

# Torch also lists, for a kernel, nodes that an earlier kernel has computed.
_SEEN_BEFORE = 0.05
_NEAREST = 8
_SIZE = re.compile(r"[\[ ](\d{1,12})\b")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "var_mean", "prepare_softmax_online", "argmax", "any")


class Matching:
    def __init__(
        self,
        sites: Sequence[Site],
        graph: Nodes,
        pre_grad: Mapping[str, Statement],
        provenance: Mapping[str, Sequence[str]],
        backward: bool,
    ) -> None:
        self._sites, self._graph, self._pre_grad = sites, graph, pre_grad
        self._backward = backward
        self._nodes: list[list[str]] = [[] for _ in sites]
        self._guessed: set[int] = set()
        self._call_of: dict[str, int] = {}
        self._free: dict[str, list[str]] = defaultdict(list)
        for node in graph.nodes.values():
            self._free[short_name(node.op).rstrip("_")].append(node.name)
        uses = Counter(site.kernel for site in sites)
        for index, site in enumerate(sites):
            key = site.handle or (site.kernel if uses[site.kernel] == 1 else "")
            listed = [n for n in provenance.get(key) or site.fragment if n in graph.nodes]
            if op := library_operator(site.kernel):
                listed = self._library_node(index, op, listed)
            self._claim(index, listed)
        self._follow_data()

    def calls(self) -> list[Call]:
        parts = [self._parts(index) for index in range(len(self._sites))]
        for index in reversed(range(len(parts) - 1)):
            # Most often a copy, made for the call that follows.
            parts[index] = parts[index] or [(_guess(o), w) for o, w in parts[index + 1]]
        return [
            Call(
                kernel=site.kernel,
                kind=site.kind,
                code_line=site.line,
                sources=source_lines.sources(found),
                nodes=tuple(nodes),
            )
            for site, found, nodes in zip(self._sites, parts, self._nodes, strict=True)
        ]

    def _claim(self, index: int, names: Sequence[str]) -> None:
        self._nodes[index] += names
        for name in names:
            self._call_of.setdefault(name, index)

    def _library_node(self, index: int, op: str, listed: list[str]) -> list[str]:
        free, names = self._free[op], self._sites[index].names
        frames = {self._pre_grad[name].frame for name in names if name in self._pre_grad}

        def at_named_line(name: str) -> bool:
            origin = self._graph.origins[name]
            return origin is not None and origin.stack[-1] in frames

        tests = [at_named_line, names.__contains__]
        for test in (listed.__contains__, *tests[:: -1 if self._backward else 1], None):
            if found := next(filter(test, free), None):
                if test is None and len(free) > 1:
                    self._guessed.add(index)
                free.remove(found)
                return [found]
        return listed[:1]

    def _follow_data(self) -> None:
        sites, nodes = self._sites, self._graph.nodes
        is_library = [library_operator(site.kernel) is not None for site in sites]
        unknown = [i for i, found in enumerate(self._nodes) if not found and not is_library[i]]
        self._guessed.update(unknown)
        if not unknown:
            return
        latest: dict[str, int] = {}
        for name in reversed(nodes):
            limits = (
                self._call_of[user] if user in self._call_of else latest[user]
                for user in self._graph.users[name]
            )
            latest[name] = min(limits, default=len(sites))
        earliest: dict[str, int] = {}
        position = 0
        for name, node in nodes.items():
            earliest[name] = max((earliest[source] for source in node.inputs), default=0)
            if name not in self._call_of and _weight(node):
                first = bisect.bisect_left(unknown, earliest[name])
                last = bisect.bisect_right(unknown, latest[name])
                here = min(max(first, bisect.bisect_left(unknown, position)), last)
                # The next kernels in the code's order, and then those before them.
                near = unknown[here:last][:_NEAREST] + unknown[first:here][::-1][:_NEAREST]
                if near:
                    self._claim(max(near, key=partial(self._fit, node)), [name])
            if name in self._call_of:
                earliest[name] = self._call_of[name]
                position = earliest[name] if is_library[earliest[name]] else position

    def _fit(self, node: Node, index: int) -> tuple[bool, bool]:
        site, origin = self._sites[index], self._graph.origins[node.name]
        listed = origin is not None and origin.stack[-1] in site.frames
        return listed, f"_{short_name(node.op)}_" in site.kernel

    def _parts(self, index: int) -> list[tuple[Origin, float]]:
        origins, names = self._graph.origins, self._nodes[index]
        site = self._sites[index]
        unsure = index in self._guessed and not library_operator(site.kernel)
        if unsure and (named := self._named_in_comment(site)):
            return named
        parts = [(origin, self._work(name, index)) for name in names if (origin := origins[name])]
        parts = [part for part in parts if part[1]] or [(origin, 1.0) for origin, _ in parts[:1]]
        parts = parts or self._named_in_comment(site)
        return [(_guess(o), w) for o, w in parts] if index in self._guessed else parts

    def _work(self, name: str, index: int) -> float:
        """A reduction's is in proportion to what it reads, and not to what it writes."""
        node = self._graph.nodes[name]
        largest = max(_elements(self._graph.nodes[n]) for n in (name, *node.inputs[:1]))
        size = largest if short_name(node.op) in _REDUCTIONS else _elements(node)
        return _weight(node) * size * (1 if self._call_of[name] == index else _SEEN_BEFORE)

    def _named_in_comment(self, site: Site) -> list[tuple[Origin, float]]:
        """A name there can be of either graph, so where both have it the line is a guess."""
        parts = []
        for name in site.names:
            frame = self._pre_grad[name].frame if name in self._pre_grad else None
            before, after = frame and Origin((frame,)), self._graph.origins.get(name)
            if origin := (after or before) if self._backward else (before or after):
                certain = not (before and after) or before.stack == after.stack
                parts.append((origin if certain else _guess(origin), 1.0))
        return parts


def _guess(origin: Origin) -> Origin:
    return Origin(origin.stack, inferred=True)


def _weight(node: Node) -> float:
    if is_view(node.op) or not node.value:
        return 0.0
    return WEIGHTS.get(short_name(node.op), ARITHMETIC)


def _elements(node: Node) -> int:
    """Symbolic sizes count as 1."""
    return max(1, math.prod(map(int, _SIZE.findall(node.value)[:16])))
