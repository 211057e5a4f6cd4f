"""The graphs of the process, what each has done, and the caps that they share."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from typing import Protocol

from .. import _drivers
from .._drivers.base import Recording
from .._options import Options
from .._report import GraphReport, Kind, Report, Skip, SkipError, SkipWarning


class HoldsRecordings(Protocol):
    engine: str

    def recordings(self) -> list[Recording]: ...

    def reset(self) -> None: ...


class Registry:
    def __init__(self) -> None:
        self.graphs: weakref.WeakKeyDictionary[GraphStats, None] = weakref.WeakKeyDictionary()
        self._used: Counter[str] = Counter()
        # Reentrant, since the collector may free a recording at any point.
        self._lock = threading.RLock()

    def reserve(self, needs: dict[str, int], options: Options) -> str | None:
        """Take all of `needs`, whose keys are options, or nothing: then name the one exceeded."""
        with self._lock:
            for name, amount in needs.items():
                if self._used[name] + amount > getattr(options, name):
                    return name
            self._used.update(needs)
            return None

    def release(self, needs: dict[str, int]) -> None:
        with self._lock:
            self._used.subtract(needs)

    def live_graphs(self) -> list[GraphStats]:
        return [stats for ref in self.graphs.keyrefs() if (stats := ref()) is not None]

    def largest(self) -> GraphStats | None:
        """The graph that holds the most recordings."""
        return max(self.live_graphs(), key=lambda one: one.report().recordings, default=None)


registry = Registry()


class GraphStats:
    """What one graph has done."""

    def __init__(self, name: str, kind: Kind, options: Options) -> None:
        self.name, self.kind, self.options = name, kind, options
        self.operators = self.recorded_operators = self.replays = self.unrecorded_calls = 0
        self.runners: weakref.WeakSet[HoldsRecordings] = weakref.WeakSet()
        self.permanent_skips: list[Skip] = []
        self._skips: dict[Skip, None] = {}

    def register(self) -> None:
        """List the graph in the report."""
        registry.graphs[self] = None

    def skip(self, skip: Skip, *, permanent: bool = False, raises: bool = True) -> None:
        """Tell the user, once. A permanent skip is a fact of the graph, and outlives a reset."""
        self.register()
        new = skip not in self._skips and skip not in self.permanent_skips
        if new and permanent:
            self.permanent_skips.append(skip)
        elif new:
            self._skips[skip] = None
        if self.options.strict and raises:
            raise SkipError(f"npugraph, {self.name}: {skip}")
        if new:
            text = f"npugraph falls back in {self.name}: {skip.reason}. {skip.remedy}."
            if skip.file and skip.line:
                warnings.warn_explicit(text, SkipWarning, skip.file, skip.line)
            else:
                warnings.warn(text, SkipWarning, stacklevel=2)

    def reset(self) -> None:
        for runner in list(self.runners):
            runner.reset()
        self.replays = self.unrecorded_calls = 0
        self._skips.clear()

    def report(self) -> GraphReport:
        runners = list(self.runners)
        recordings = [recording for runner in runners for recording in runner.recordings()]
        by_size = sorted(recordings, key=lambda recording: recording.shared_bytes)
        pools = {recording.pool_id: recording.shared_bytes for recording in by_size}
        return GraphReport(
            name=self.name,
            kind=self.kind,
            driver=", ".join(sorted({runner.engine for runner in runners})) or "no driver",
            operators=self.operators,
            recorded_operators=self.recorded_operators if runners else 0,
            recordings=len(recordings),
            replays=self.replays,
            unrecorded_calls=self.unrecorded_calls,
            memory_bytes=sum(recording.own_bytes for recording in recordings) + sum(pools.values()),
            skips=(*self.permanent_skips, *self._skips),
        )


def report() -> Report:
    """For each graph, its recordings, replays, memory held and skips. It prints well."""
    return Report(tuple(stats.report() for stats in registry.live_graphs()))


def reset() -> None:
    """Free every recording and zero the counts. Functions record again when next called."""
    for stats in registry.live_graphs():
        stats.reset()
    registry.graphs.clear()
    _drivers.reset()


def mark_step_begin() -> None:
    """Say that the outputs of earlier calls are no longer needed.

    It matters only under `copy_outputs=False` or `trees=True`: other outputs stay valid.
    """
    _drivers.mark_step()
