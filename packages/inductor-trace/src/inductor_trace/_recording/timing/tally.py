"""Add up the measured times of one graph's kernel calls."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from ..._format.graph_files import GraphData
from ..._format.model import Graph
from ..._format.times import CallTime, Peaks, Times
from .spread import Run, spread

_SAVE_EVERY_SECONDS = 5.0
# Bytes and FLOPs are averaged over this many of the sizes that a dynamic graph ran with.
_MAX_SIZES = 64
_RUNS_FOR_SPREAD = 1024  # the latest


class Tally:
    def __init__(self, graph: Graph, data: GraphData) -> None:
        self.graph_id = graph.id
        self.devices = [call.device for call in graph.calls]
        self.range_prefix = data.range_prefix
        self.runs = 0
        """All runs of the graph, the first included."""
        self._costs, self._symbols = data.costs, data.symbols
        self._timed_runs = 0
        self._warm: set[int] = set()
        self._counts = [0] * len(graph.calls)
        self._totals_us = [0.0] * len(graph.calls)
        self._sizes: Counter[tuple[int, ...]] = Counter()
        self._latest: deque[Run] = deque(maxlen=_RUNS_FOR_SPREAD)
        self._saved_runs, self._saved_at = 0, 0.0
        self._lock = threading.Lock()

    def sizes_of(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(
            int(inputs[index] if dim is None else inputs[index].shape[dim])
            for index, dim in self._symbols.values()
        )

    def add(
        self, samples: Sequence[tuple[int, float]] | None, sizes: tuple[int, ...], on_cpu: float = 1
    ) -> None:
        """Count a run. `samples` has calls and their microseconds; None if it was not timed."""
        with self._lock:
            self.runs += 1
            if samples is None:
                if self.runs == 1:
                    self._warm.update(range(len(self._counts)))
                return
            for call, microseconds in samples:
                # A call in a branch can first run much later than its graph.
                if call in self._warm:
                    self._counts[call] += 1
                    self._totals_us[call] += microseconds
                self._warm.add(call)
            if self.runs > 1:
                self._timed_runs += 1
                self._sizes[sizes] += 1
                self._latest.append(Run(sizes, sum(time for _, time in samples), on_cpu))

    @property
    def timed(self) -> bool:
        return self._timed_runs > 0

    @property
    def unsaved(self) -> bool:
        return self.timed and self.runs > self._saved_runs

    @property
    def due(self) -> bool:
        """Saving after the 2nd, 4th, 8th... run costs little, and a killed job keeps its times."""
        waited = time.monotonic() - self._saved_at
        return self.unsaved and (self.runs >= 2 * self._saved_runs or waited > _SAVE_EVERY_SECONDS)

    def take_times(self, peaks: dict[str, Peaks]) -> Times:
        with self._lock:
            self._saved_runs, self._saved_at = self.runs, time.monotonic()
            # Where only some runs were timed, they stand for the others.
            scale = (self.runs - 1) / self._timed_runs
            sizes = list(self._sizes.items())
            sizes = sizes[:: math.ceil(len(sizes) / _MAX_SIZES)]
            calls = tuple(
                CallTime(
                    runs=round(count * scale),
                    time_us=total / count if count else None,
                    bytes=self._mean(cost.bytes, sizes),
                    flops=self._mean(cost.flops, sizes),
                )
                for count, total, cost in zip(
                    self._counts, self._totals_us, self._costs, strict=True
                )
            )
            return Times(self.runs - 1, calls, spread(self._latest), peaks)

    def _mean(self, formula: str | None, sizes: list[tuple[tuple[int, ...], int]]) -> int | None:
        if formula is None or formula.isdigit():
            return None if formula is None else int(formula)
        # The formula is this package's own output, and never comes from a trace folder.
        code = compile(formula, "<cost>", "eval")
        total = sum(
            count * eval(code, {"math": math}, dict(zip(self._symbols, values, strict=True)))
            for values, count in sizes
        )
        return round(float(total) / sum(count for _, count in sizes))
