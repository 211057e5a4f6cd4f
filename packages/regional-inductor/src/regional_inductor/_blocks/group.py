"""The compiled code that blocks of one structure have in common."""

from __future__ import annotations

import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .._guards.check import Call, Mismatch
from .._guards.describe import NotPortableError
from .._portable.template import Template
from .._torch import context, cpp_wrapper, frames, metrics
from .._transformers import kv_cache
from .._warning import warn
from .adapters import adapter_names


@dataclass(frozen=True)
class CompileReport:
    """One graph: the seconds that its forward and backward took to compile, and why."""

    seconds: float
    cause: str


@dataclass
class DynamoEntry:
    """A function under Dynamo. After a graph break it takes every call, so each kind has one."""

    frame: frames.Frame
    fallback_reasons: list[str] = field(default_factory=list)


@dataclass
class Job:
    """All that another process needs to compile one call."""

    group: str
    name: str
    settings: Mapping[str, Any]
    indices: Sequence[tuple[str, str]]
    subgroup: str
    on_cpu: bool
    state: dict[str, Any]
    call: Call


class Subgroup:
    """The members that began with equal constants, and so will probably need the same variants."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.latest: frames.Variant | None = None
        self.name = name
        self._settings = settings
        self._entries: dict[Hashable, DynamoEntry] = {}

    def entry(self, call_kind: Hashable, *, on_cpu: bool) -> DynamoEntry:
        if (call_kind, on_cpu) not in self._entries:
            self._entries[call_kind, on_cpu] = self.new_entry(on_cpu=on_cpu)
        return self._entries[call_kind, on_cpu]

    def new_entry(self, *, on_cpu: bool) -> DynamoEntry:
        settings = cpp_wrapper.settings_for(self._settings) if on_cpu else self._settings
        return DynamoEntry(frames.Frame(self.name, settings))

    def has_fallen_back(self, call_kind: Hashable, *, on_cpu: bool) -> bool:
        entry = self._entries.get((call_kind, on_cpu))
        return bool(entry and entry.fallback_reasons)


class Group:
    def __init__(
        self,
        name: str,
        settings: Mapping[str, Any],
        indices: Sequence[tuple[str, str]],
        *,
        shared: bool,
    ) -> None:
        self.id = uuid.uuid4().hex
        self.name = name
        self.shared = shared
        self.given_settings = dict(settings)
        # Dynamo would count the limit for the class, so the blocks count it themselves.
        self.settings = {k: v for k, v in settings.items() if k != "recompile_limit"}
        self.indices = indices
        self.variants: list[frames.Variant] = []
        # Code from a file or from the background, which becomes a variant when a call fits it.
        self.templates: list[Template] = []
        self.loaded = 0
        self.compilations: list[CompileReport] = []
        self.gaps: set[str] = set()  # why some calls have no code, and will get none
        # How many blocks in a row have needed code of their own.
        self.unshared = 0
        self._warned: set[str] = set()
        self._subgroups: dict[Hashable, Subgroup] = {}

    @property
    def limit(self) -> int:
        """How many compiles one block may need."""
        return self.given_settings.get("recompile_limit") or context.recompile_limit()

    def warn_once(self, message: str, cause: str = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(f"{self.name} {message}. {cause}".strip())

    def note_gap(self, gap: str, cause: str = "") -> None:
        self.gaps.add(gap)
        self.warn_once(gap, cause)

    def subgroup(self, constants: Hashable) -> Subgroup:
        if constants not in self._subgroups:
            self._subgroups[constants] = Subgroup(frames.unique_name(self.name), self.settings)
        return self._subgroups[constants]

    def add(self, new: Sequence[frames.Variant]) -> None:
        self.variants = [*(variant for variant in self.variants if variant.valid), *new]

    def traced(self) -> list[frames.TracedVariant]:
        return [v for v in self.variants if isinstance(v, frames.TracedVariant) and v.valid]

    def adopt(self, call: Call) -> frames.Variant | list[Mismatch]:
        """A variant for the call that needs no compile, or why each template does not fit."""
        adapters = adapter_names(call["block"])
        templates = list(self.templates)
        for variant in self.traced():
            if variant.adapters and variant.adapters != adapters:
                with suppress(NotPortableError):
                    variant.template = variant.template or Template.of(variant)
                    templates.append(variant.template)
        mismatches = []
        for template in templates:
            found = template.bind(call, adapters)
            if not isinstance(found, Mismatch):
                self.add([found])
                return found
            mismatches.append(found)
        return mismatches

    def run(self, entry: DynamoEntry, call: Call, cause: str) -> tuple[Any, list[frames.Variant]]:
        """Run a call that no variant accepts through Dynamo: its result, and the new variants."""
        last = metrics.last_attempt()
        try:
            # Blocks count their own variants. Past a graph break only Dynamo's limit can.
            with self._varying(call) as symbolic:
                result = entry.frame.run(call, symbolic, limited=bool(entry.fallback_reasons))
        finally:
            new = entry.frame.take_variants()
            for variant in new:
                variant.adapters = adapter_names(call["block"])
            self.add(new)
            attempts = metrics.attempts_since(last)
            self.compilations += [CompileReport(a.seconds, cause) for a in attempts if a.has_graph]
        if not new:
            _explain(entry, attempts)
        return result, list(new)

    def compile_only(self, job: Job) -> Template:
        """Compile a call whose tensors have no values, and run nothing."""
        frame = self.subgroup(job.subgroup).new_entry(on_cpu=job.on_cpu).frame
        with self._varying(job.call) as symbolic:
            variant = frame.compile_only(job.call, symbolic)
        variant.adapters = adapter_names(job.call["block"])
        return Template.of(variant)

    @contextmanager
    def _varying(self, call: Call) -> Iterator[Sequence[str]]:
        """Mark the sizes that will vary, and give the names of the attributes that will."""
        arguments = *call["args"], *call["kwargs"].values()
        is_static = self.settings.get("dynamic") is False
        with frames.varying([] if is_static else kv_cache.varying_dimensions(arguments)):
            yield (*kv_cache.SYMBOLIC, *sorted({name for _, name in self.indices}))


def is_on_cpu(call: Call, module: torch.nn.Module) -> bool:
    values = *call["args"], *call["kwargs"].values(), *module.parameters()
    return {value.device.type for value in values if isinstance(value, torch.Tensor)} == {"cpu"}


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
