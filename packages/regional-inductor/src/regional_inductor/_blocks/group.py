"""The compiled code that blocks of one structure have in common."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._torch import context, cpp_wrapper, guards, metrics
from .._transformers import kv_cache


@dataclass
class Compilation:
    """One graph that was compiled for the group."""

    id: str
    seconds: float
    cause: str
    backward_seconds: float = 0.0


@dataclass
class DynamoEntry:
    """A function under Dynamo. After a graph break it takes every call, so each kind has one."""

    frame: guards.Frame
    fallback_reasons: list[str] = field(default_factory=list)


class Subgroup:
    """The members that began with equal constants, and so will probably need the same variants."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.latest: guards.Variant | None = None
        self._name = name
        self._settings = settings
        self._entries: dict[Hashable, DynamoEntry] = {}

    def entry(self, call_kind: Hashable, *, infers_on_cpu: bool) -> DynamoEntry:
        key = call_kind, infers_on_cpu
        if key not in self._entries:
            settings = self._settings
            if infers_on_cpu:
                settings = cpp_wrapper.settings_for(settings)
            self._entries[key] = DynamoEntry(guards.Frame(self._name, settings))
        return self._entries[key]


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
        self.warned: set[str] = set()
        self.settings = dict(settings)
        self.indices = indices
        self.variants: list[guards.Variant] = []
        self.compilations: list[Compilation] = []
        self._limit: int | None = self.settings.pop("recompile_limit", None)
        self._symbolic = (*kv_cache.SYMBOLIC, *sorted({name for _, name in indices}))
        self._subgroups: dict[Hashable, Subgroup] = {}

    @property
    def limit(self) -> int:
        """How many variants one block may use."""
        return self._limit or context.recompile_limit()

    def subgroup(self, constants: Hashable) -> Subgroup:
        if constants not in self._subgroups:
            self._subgroups[constants] = Subgroup(guards.unique_name(self.name), self.settings)
        return self._subgroups[constants]

    def run(
        self, entry: DynamoEntry, call: guards.Call, cause: str
    ) -> tuple[Any, list[guards.Variant]]:
        """Run a call that no variant accepts through Dynamo: its result, and the new variants."""
        last = metrics.last_attempt()
        try:
            # Blocks count their own variants. Past a graph break only Dynamo's limit can.
            result = entry.frame.run(call, self._symbolic, limited=bool(entry.fallback_reasons))
        finally:
            new = entry.frame.take_variants()
            self.variants = [variant for variant in self.variants if variant.valid] + new
            attempts = metrics.attempts_since(last)
            if attempts:
                self.note_backward_times()
            self.compilations += [
                Compilation(attempt.id, attempt.seconds, cause)
                for attempt in attempts
                if attempt.has_graph
            ]
        if not new:
            _explain(entry, attempts)
        return result, new

    def note_backward_times(self) -> None:
        """A backward graph is compiled during the first backward pass, out of a block's sight."""
        times = metrics.backward_seconds()
        for compilation in self.compilations:
            compilation.backward_seconds = times.get(compilation.id, compilation.backward_seconds)


def _explain(entry: DynamoEntry, attempts: Sequence[metrics.Attempt]) -> None:
    breaks = [attempt.graph_break for attempt in attempts if attempt.graph_break]
    failures = [attempt.failure for attempt in attempts if attempt.failure]
    if not entry.fallback_reasons and breaks:
        entry.fallback_reasons.append(f"split by a graph break ({breaks[0]})")
    if len(entry.fallback_reasons) < 2 and failures:
        entry.fallback_reasons.append(f"left to run eager by Dynamo ({failures[0]})")
    if not entry.fallback_reasons:
        entry.fallback_reasons.append(
            "left to run eager by Dynamo (it is disabled, or found no operations)"
        )
