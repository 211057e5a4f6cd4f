"""The compiled code that blocks of one structure have in common."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _kv_cache
from ._torch import cpu_inference, frames


@dataclass
class Compilation:
    """One graph that was compiled for the group."""

    id: str
    seconds: float
    cause: str
    backward_seconds: float = 0.0


@dataclass
class Lane:
    """A way into Dynamo. After a graph break it takes every call, so unlike calls get their own."""

    frame: frames.Frame
    trouble: list[str] = field(default_factory=list)


class Kin:
    """The members that began with equal constants, and so will probably need the same variants."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.latest: frames.Variant | None = None
        self._name = name
        self._settings = settings
        self._lanes: dict[Hashable, Lane] = {}

    def lane(self, circumstances: Hashable, *, infers_on_cpu: bool) -> Lane:
        key = circumstances, infers_on_cpu
        if key not in self._lanes:
            settings = self._settings
            if infers_on_cpu:
                settings = cpu_inference.settings_for(settings)
            self._lanes[key] = Lane(frames.Frame(self._name, settings))
        return self._lanes[key]


class Group:
    def __init__(
        self,
        name: str,
        settings: Mapping[str, Any],
        indices: Sequence[tuple[str, str]],
        *,
        shared: bool,
    ) -> None:
        self.name = name
        self.shared = shared
        self.announced: set[str] = set()
        self.settings = dict(settings)
        self.indices = indices
        self.variants: list[frames.Variant] = []
        self.compilations: list[Compilation] = []
        self._limit: int | None = self.settings.pop("recompile_limit", None)
        self._symbolic = (*_kv_cache.SYMBOLIC, *sorted({name for _, name in indices}))
        self._kin: dict[Hashable, Kin] = {}

    @property
    def limit(self) -> int:
        """How many variants one block may use."""
        return self._limit or frames.recompile_limit()

    def kin(self, constants: Hashable) -> Kin:
        if constants not in self._kin:
            self._kin[constants] = Kin(frames.unique_name(self.name), self.settings)
        return self._kin[constants]

    def run(self, lane: Lane, call: frames.Call, cause: str) -> tuple[Any, list[frames.Variant]]:
        """Run a call that no variant accepts through Dynamo: its result, and the new variants."""
        bookmark = frames.last_attempt()
        try:
            # Blocks count their own variants. Past a graph break only Dynamo's limit can.
            result = lane.frame.run(call, self._symbolic, limited=bool(lane.trouble))
        finally:
            new = lane.frame.take_variants()
            self.variants = [variant for variant in self.variants if variant.valid] + new
            attempts = frames.attempts_since(bookmark)
            if attempts:
                self.note_backward_times()
            self.compilations += [
                Compilation(attempt.id, attempt.seconds, cause)
                for attempt in attempts
                if attempt.has_graph
            ]
        if not new:
            _explain(lane, attempts)
        return result, new

    def note_backward_times(self) -> None:
        """A backward graph is compiled during the first backward pass, out of a block's sight."""
        times = frames.backward_seconds()
        for compilation in self.compilations:
            compilation.backward_seconds = times.get(compilation.id, compilation.backward_seconds)


def _explain(lane: Lane, attempts: Sequence[frames.Attempt]) -> None:
    breaks = [attempt.graph_break for attempt in attempts if attempt.graph_break]
    failures = [attempt.failure for attempt in attempts if attempt.failure]
    if not lane.trouble and breaks:
        lane.trouble.append(f"split by a graph break ({breaks[0]})")
    if len(lane.trouble) < 2 and failures:
        lane.trouble.append(f"left to run eager by Dynamo ({failures[0]})")
    if not lane.trouble:
        lane.trouble.append("left to run eager by Dynamo (it is disabled, or found no operations)")
