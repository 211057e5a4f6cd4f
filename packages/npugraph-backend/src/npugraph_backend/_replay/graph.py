"""An ATen graph as a boxed function that records what it can and runs the rest."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from .._analysis.lengths import find_lengths
from .._analysis.piece import Boxed, Piece, attribute_of
from .._analysis.recordable import located, tensors_in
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


class Graph:
    def __init__(self, module: fx.GraphModule, static: Collection[int], stats: GraphStats) -> None:
        self._boxed_call = True
        self._module, self._stats = module, stats
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._outputs = list(module.graph.find_nodes(op="output")[0].args[0])
        self._static = {self._inputs[i] for i in static}
        self._failed: dict[fx.Node, Skip] = {}
        self._plan()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        return self._run(args) if self.whole is None else self.whole.run(args)

    def _plan(self) -> None:
        stats = self._stats
        parts = partition(self._module.graph, stats.options, self._failed)
        stats.operators, stats.recorded_operators = (parts.operators, parts.recorded_operators)
        for node, skip in parts.skips.items():
            stats.skip(located(skip, frame_of(node)), permanent=True)

        first, device = parts.pieces[0]
        unused = set(self._inputs).difference(first.inputs)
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
        work = Work(
            run=piece.run,
            piece=piece,
            static=piece.views_of(self._static),
            written=piece.written(),
            addresses_storage=piece.addresses_storage(),
            lengths=find_lengths(piece, driver.length_arguments),
        )
        # Weak, so that the recordings go as soon as the graph does.
        graph = weakref.proxy(self)
        return Runner(work, driver, self._stats, lambda *failure: bool(graph._cut(*failure)))

    def _cut(self, node: fx.Node, skip: Skip) -> bool:
        """Leave `node` out from the next call on, so that the nodes around it are recorded."""
        if len(self._failed) >= _MOST_CUTS:
            return False
        self._failed[node] = skip
        self._plan()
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
