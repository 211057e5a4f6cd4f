"""Assemble one graph from its texts in a log."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from .._format.layout import CPP_CODE, PYTHON_CODE, READABLE, RUNNABLE, TRANSFORMED
from .._format.model import Frame, Graph, GraphKind, Origin
from .._parsing import settings
from .._parsing.printed_graph import Statement
from .._parsing.stacks import stack_in
from .code import call_sites
from .matching import Matching
from .nodes import Nodes

# The order in which torch logs them.
_STAGES = (RUNNABLE, READABLE, TRANSFORMED, PYTHON_CODE, CPP_CODE)


@dataclass
class Texts:
    files: dict[str, str] = field(default_factory=dict)
    cached: bool | None = None
    maps: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """Torch's provenance maps."""
    frames: dict[str, set[Frame]] = field(default_factory=dict)
    """All that torch lists for a call, in no order. It has these for a backward too."""

    @property
    def code(self) -> str | None:
        return self.files.get(CPP_CODE) or self.files.get(PYTHON_CODE)

    def is_past(self, file: str) -> bool:
        """Whether a text for `file` must belong to the next graph."""
        return any(later in self.files for later in _STAGES[_STAGES.index(file) :])

    def add_maps(self, maps: Any) -> None:
        for name in ("cppCodeToPost", "postToPre"):
            self.maps[name] = _lists(maps.get(name) if isinstance(maps, dict) else None)

    def add_stacks(self, stacks: Any) -> None:
        for call, texts in _lists(stacks).items():
            self.frames[call] = {frame for text in texts for frame in stack_in(text)}


def _lists(found: Any) -> dict[str, list[str]]:
    return {
        key: [item for item in items if isinstance(item, str)]
        for key, items in (found.items() if isinstance(found, dict) else ())
        if isinstance(items, list)
    }


def assemble(
    texts: Texts, kind: GraphKind, pre_grad: Mapping[str, Statement]
) -> tuple[Graph, Iterable[Statement]]:
    """The graph, and the statements of it that quote a source line."""
    nodes = Nodes(
        texts.files.get(TRANSFORMED, ""),
        pre_grad,
        texts.maps.get("postToPre", {}),
        bool(texts.cached),
    )
    sites = call_sites(texts.code or "")
    for site in sites:
        site.frames = texts.frames.get(site.handle or "", set())
    provenance = texts.maps.get("cppCodeToPost", {})
    calls = Matching(sites, nodes, pre_grad, provenance, kind == "backward").calls()
    origins: dict[Origin, int] = {}

    def indices(name: str) -> tuple[int, ...]:
        origin = nodes.origins[name] if nodes.nodes[name].op != "input" else None
        return (origins.setdefault(origin, len(origins)),) if origin else ()

    located = tuple(replace(node, origins=indices(name)) for name, node in nodes.nodes.items())
    files = {origin.stack[-1].file for origin in origins}
    # The views learn of source files from the origins.
    for source in (s for call in calls for s in call.sources if s.file not in files):
        origins.setdefault(Origin((Frame(source.file, source.line, ""),)), len(origins))
    graph = Graph(
        kind=kind,
        aot=CPP_CODE in texts.files,
        cached=texts.cached,
        code_file=CPP_CODE if CPP_CODE in texts.files else PYTHON_CODE,
        settings=settings.from_script(texts.files.get(RUNNABLE, "")),
        calls=tuple(calls),
        nodes=located,
        origins=tuple(origins),
    )
    return graph, nodes.statements
