"""One of the two traces that are compared."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ..._format import layout, storage
from ..._format.model import Call, Compile, Graph, Node, Trace
from ..._format.places import Places
from ..._parsing import settings
from ..ranks import Ranks
from .model import Line


class Side:
    def __init__(self, trace: Trace, folder: Path) -> None:
        self.ranks = len({compile.rank for compile in trace.compiles})
        self.trace = Ranks(trace).deduplicated
        self._folder, self._places = folder, Places(trace, folder)
        self._compiles = {compile.id: compile for compile in trace.compiles}
        self.settings = cache(self._settings)

    def lines(self, file: str | None, line: int | None) -> tuple[Line, ...]:
        if file is None:
            return ()
        return (Line(file, line, self._places.place(file, line), self._places.code(file, line)),)

    def lines_of_nodes(self, graph: Graph, nodes: Iterable[Node]) -> tuple[Line, ...]:
        frames = (graph.origins[node.origins[0]].stack[-1] for node in nodes if node.origins)
        return self._distinct((frame.file, frame.line) for frame in frames)

    def lines_of_calls(self, calls: Iterable[Call]) -> tuple[Line, ...]:
        return self._distinct((s.file, s.line) for call in calls for s in call.sources[:1])

    def compile_of(self, graph: Graph) -> Compile:
        return self._compiles.get(graph.compile_id) or Compile(id=graph.compile_id)

    def _distinct(self, places: Iterable[tuple[str, int]]) -> tuple[Line, ...]:
        return tuple(line for place in dict.fromkeys(places) for line in self.lines(*place))

    def _settings(self, compile_id: str) -> dict[str, str]:
        if compile_id not in self._compiles or Path(compile_id).name != compile_id:
            return {}
        file = self._folder / layout.COMPILES / compile_id / layout.METRICS_FILE
        text = storage.read_text(file) or "{}"
        storage.refuse_deep_json(text.encode(), str(file))
        try:
            return settings.from_metrics(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise storage.TraceError(f"the trace is damaged: metrics of {compile_id}") from error


def code_of(lines: Iterable[Line]) -> tuple[str, ...]:
    """What stays the same when lines move, or their comments change."""
    return tuple(line.code.partition("#")[0].strip() for line in lines)
