"""The traces of one function: use one that fits the call, else trace again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._analysis.layouts import is_recordable, layout_of
from .._analysis.recordable import located
from .._options import Options
from .._replay.graph import Graph
from .._replay.registry import GraphStats
from .._report import CaptureError, Kind, Skip
from .._torch.basics import ambient_modes, leaf_paths, unflatten
from .arguments import Arguments, refill
from .fakes import FakeInputs
from .trace import Traced, trace

_MOST_TRACES = 8
_MOST_KNOWN_SHAPES = 4096


class Trace:
    def __init__(self, traced: Traced, key: Hashable, given: Arguments, stats: GraphStats) -> None:
        self.key, self.state, self.stats, self.modes = key, traced.state, stats, ambient_modes()
        self.state_layouts = list(map(layout_of, traced.state))
        self.guards, self._assignments = traced.guards(), traced.assignments
        self.positions, self._takes_sizes = traced.positions, traced.takes_sizes
        count = len(self.positions)
        self.graph = Graph(traced.module, self.static_inputs(count), stats)
        self._structure, self._new_caches = traced.output_structure, traced.new_caches
        self._returned_caches = traced.returned_caches
        self._known_shapes: set[Hashable] = set()
        self.returns_leaf = self._structure.is_leaf() and not (self._assignments or given.caches)
        self.takes_only_tensors = traced.takes_only_tensors

    def static_inputs(self, first: int) -> Sequence[int]:
        return range(first, first + len(self.state))

    def fits(self, key: Hashable, given: Arguments) -> bool:
        return key == self.key and self._has_sizes_of(given) and self.guards.hold()

    def state_fits(self) -> bool:
        return self.state_layouts == list(map(layout_of, self.state))

    def _has_sizes_of(self, given: Arguments) -> bool:
        if self._takes_sizes is None:
            return True
        inputs = [given.leaves[i] for i in self.positions]
        if (shapes := tuple(map(layout_of, inputs))) not in self._known_shapes:
            if not self._takes_sizes(inputs):
                return False
            if len(self._known_shapes) >= _MOST_KNOWN_SHAPES:
                self._known_shapes.clear()
            self._known_shapes.add(shapes)
        return True

    def inputs(self, given: Arguments) -> list[Any]:
        return [*(given.leaves[i] for i in self.positions), *self.state]

    def replay(self, key: Hashable, given: Arguments) -> Sequence[Any] | None:
        """A short cut: a recording checks all sizes, and has only those that fitted before."""
        runner = self.graph.whole
        if runner and key == self.key and self.guards.check():
            return runner.replay(self.inputs(given))
        return None

    def run(self, given: Arguments) -> Any:
        outputs = self.graph(self.inputs(given))
        self.guards.speed_up()
        return self.finish(outputs, given.caches)

    def finish(self, outputs: Sequence[Any], caches: list[Any]) -> Any:
        count = self._structure.num_leaves
        results, rest = list(outputs[:count]), iter(outputs[count:])
        for guard in self._assignments:
            guard.write(next(rest))
        if self._new_caches:
            refill(caches, self._new_caches, rest)
        for at, i in self._returned_caches:
            results[at] = caches[i]
        return unflatten(results, self._structure)


class Traces:
    kind: Kind = "inference"

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.function, self.options = function, options
        self._traces: list[Trace] = []
        self._times_traced = 0
        self._lock = threading.RLock()

    def mode(self, *arguments: Any) -> FakeInputs:
        return FakeInputs(*arguments)

    def load(self, traced: Traced, key: Hashable, given: Arguments, stats: GraphStats) -> Trace:
        return Trace(traced, key, given, stats)

    def find(self, given: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self.key_of(given)
        with self._lock:
            for known in self._traces:
                if known.fits(key, given) and known.state_fits():
                    return known
            for i, leaf in enumerate(given.leaves):
                if not is_recordable(leaf):
                    path = [*leaf_paths(args, dict(sorted(kwargs.items()))), "a cache's item"]
                    raise CaptureError(
                        f"cannot capture {self.name}: {path[min(i, len(path) - 1)]}, a "
                        f"{type(leaf).__name__}, is neither a plain dense tensor nor a constant"
                        + ". Pass it as a plain dict."
                        * isinstance(leaf, Mapping)
                    )
            return self._trace(key, given)

    def key_of(self, given: Arguments) -> Hashable:
        return ambient_modes(), given.structure, *self._kinds_of(given)

    def _kinds_of(self, given: Arguments) -> list[Hashable]:
        """What a trace fixes of each leaf."""
        if not self.options.dynamic:
            return list(map(layout_of, given.leaves))
        own = given.own
        return [
            (type(leaf), leaf.layout, leaf.dim(), leaf.dtype, leaf.device)
            if isinstance(leaf, Tensor)
            else layout_of(leaf)
            if i < own
            else int
            for i, leaf in enumerate(given.leaves)
        ]

    def _trace(self, key: Hashable, given: Arguments) -> Trace:
        stats = GraphStats(self.name, self.kind, self.options)
        self._times_traced += 1
        if self._times_traced == _MOST_TRACES + 1:
            reason = (
                "its Python state, or the form of its inputs, keeps changing, so it is retraced"
            )
            stats.skip(Skip("retraced", reason, "Update tensors in place"), permanent=True)
        with torch.inference_mode(False):
            traced = trace(self.function, self.name, given, self.mode, self.options.dynamic)
        if frame := traced.reads.prints:
            skip = Skip("prints", "a replay does not print", "Print outside the captured function")
            stats.skip(located(skip, frame), permanent=True)
        if traced.dropped_write:
            reason = (
                f"a replay does not update {traced.dropped_write!r}, which no result depends on"
            )
            stats.skip(Skip("scratch_state", reason, "Return it, if you need it"), permanent=True)
        # A flag may be switched back. But an old trace must not keep replaced weights alive.
        reached = set(map(id, traced.reads.state.tensors))
        kept = [known for known in self._traces if self.is_alive(known, reached)]
        new = self.load(traced, key, given, stats)
        if traced.reads.rewinds_random_state and new.graph.draws():
            raise CaptureError(
                f"cannot capture {self.name}: activation checkpointing draws its random numbers "
                "twice, which a replay cannot. Turn off checkpointing or dropout."
            )
        self._traces = [new, *kept][:_MOST_TRACES]
        return new

    def is_alive(self, known: Any, reached: set[int]) -> bool:
        return reached.issuperset(map(id, known.state))
