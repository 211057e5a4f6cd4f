"""An ATen graph as a boxed function that records what it can and runs the rest."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from .._analysis.lengths import find_lengths
from .._analysis.operators import draws
from .._analysis.piece import Boxed, Piece, aliases_of, attribute_of
from .._analysis.recordable import located, tensors_in
from .._analysis.scalars import computed_from
from .._analysis.source import frame_of
from .._drivers import driver_for
from .._drivers.base import Work
from .._report import Skip
from .._torch.basics import leaves, plain_execution
from .partition import partition
from .registry import GraphStats
from .runner import Runner

# Each cut records the graph's pieces anew, so their number has a bound.
_MOST_CUTS = 8


def _exact(scalar: Any) -> str:
    return float(scalar.item()).hex()


class Graph:
    def __init__(
        self,
        module: fx.GraphModule,
        static: Collection[int],
        stats: GraphStats,
        saved: Collection[int] = (),
        floats: Collection[fx.Node] = (),
    ) -> None:
        """`saved` are the outputs for the backward. `floats` are inputs that seldom change."""
        self._boxed_call = True
        self._module, self._stats = module, stats
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._outputs = list(module.graph.find_nodes(op="output")[0].args[0])
        self._static = {self._inputs[i] for i in static}
        visible = [node for at, node in enumerate(self._outputs) if at not in saved]
        self._saved = {self._outputs[at] for at in saved}.difference(*map(aliases_of, visible))
        self._failed: dict[fx.Node, Skip] = {}
        self._failures: Counter[Any] = Counter()
        # For each float that has not changed yet, its position and its value.
        self._floats: dict[int, str | None] = {self._inputs.index(node): None for node in floats}
        self._lock = threading.RLock()
        self._plan(self._floats)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self._floats and any(_exact(args[i]) != value for i, value in self._floats.items()):
            self._follow_floats(args)
        return self._run(args) if self.whole is None else self.whole.run(args)

    @cached_property
    def uncut(self) -> Piece:
        nodes = [node for node in self._module.graph.nodes if node.op == "call_function"]
        return Piece(nodes, self._inputs, self._outputs)

    def has_effects(self) -> bool:
        return bool(self.uncut.written()) or self.draws()

    def draws(self) -> bool:
        return any(draws(*call) for call in self.uncut.calls())

    def _follow_floats(self, args: list[Any]) -> None:
        """Recordings hold the first call's floats. One that changes is read in each call."""
        with self._lock:
            given = {i: _exact(args[i]) for i in self._floats}
            same = {i: value for i, value in given.items() if self._floats[i] in (None, value)}
            if len(same) < len(given):
                self._plan(same)
            self._floats = {**same}  # Last, since other threads read it without the lock.

    def _plan(self, floats: Collection[int]) -> None:
        stats, graph = self._stats, self._module.graph
        self._constants = computed_from(graph, [self._inputs[i] for i in floats])
        parts = partition(graph, stats.options, self._failed, self._constants)
        stats.operators, stats.recorded_operators = (parts.operators, parts.recorded_operators)
        for node, skip in parts.skips.items():
            stats.skip(located(skip, frame_of(node)), permanent=True)

        first, device = parts.pieces[0]
        unused = set(self._inputs).difference(first.inputs, self._constants)
        on_device = all(t.device == device for n in unused for t in tensors_in(n.meta.get("val")))
        # The one runner of a graph that needs no cut. It checks every input.
        self.whole: Runner | None
        if len(parts.pieces) == 1 and device is not None and on_device:
            self.whole = self._runner(Piece(first.nodes, self._inputs, self._outputs), device)
            return
        last_use = {node: piece for piece, _ in parts.pieces for node in piece.inputs}
        for output in leaves(self._outputs):
            last_use.pop(output, None)
        self._steps: list[tuple[Piece, Boxed, list[fx.Node]]] = [
            (
                piece,
                piece.run if device is None else self._runner(piece, device).run,
                [node for node in piece.inputs if last_use.get(node) is piece],
            )
            for piece, device in parts.pieces
        ]
        self.whole = None

    def _runner(self, piece: Piece, device: torch.device) -> Runner:
        driver = driver_for(device)
        static = piece.views_of(self._static)
        constants = {i for i, node in enumerate(piece.inputs) if node in self._constants}
        work = Work(
            run=piece.run,
            piece=piece,
            static=static,
            caches=piece.partly_written() & piece.views_of(set(self._inputs)) - static,
            unstaged=piece.unread() | constants,
            saved=frozenset(
                at
                for at, node in enumerate(piece.outputs)
                if isinstance(node, fx.Node) and node in self._saved
            ),
            written=piece.written(),
            addresses_storage=piece.addresses_storage(),
            lengths=find_lengths(piece, driver.length_arguments),
        )
        # Weak, so that the recordings go as soon as the graph does.
        graph = weakref.proxy(self)
        return Runner(work, driver, self._stats, lambda *failure: bool(graph._cut(*failure)))

    def _cut(self, node: fx.Node, skip: Skip) -> bool:
        """Leave `node` out from the next call on, so that the nodes around it are recorded."""
        with self._lock:
            if self._failures.total() >= _MOST_CUTS:
                return False
            self._failures[node.target] += 1
            # The second time, the operator is to blame, as dropout is on an Ascend 950.
            same = self._module.graph.find_nodes(op="call_function", target=node.target)
            self._failed.update(
                dict.fromkeys(same if self._failures[node.target] > 1 else [node], skip)
            )
            self._plan(self._floats)
            return True

    def _run(self, args: list[Any]) -> Sequence[Any]:
        self._stats.register()
        values = dict(zip(self._inputs, args, strict=True))
        args.clear()
        with plain_execution():
            for piece, run, finished in self._steps:
                box = [values[node] for node in piece.inputs]
                for node in finished:
                    del values[node]
                values.update(zip(piece.outputs, run(box), strict=True))
        return list(
            fx.map_arg(self._outputs, lambda n: values[n] if n in values else attribute_of(n))
        )
