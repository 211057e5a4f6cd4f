"""Compile phases and kernel times as a Chrome trace, which Perfetto opens."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._format import layout, storage
from .._format.model import Graph, Trace
from .._format.times import Span

Event = dict[str, Any]


def chrome_trace(trace: Trace, folder: Path) -> dict[str, Any]:
    """Each rank is a process, with a track for each compile and one for each timed graph."""
    spans = {}
    for file in sorted((folder / layout.COMPILES).glob(f"*/{layout.TIMELINE_FILE}")):
        spans[file.parent.name] = storage.read(file, list[Span])
    every = [span for found in spans.values() for span in found]
    zero = min((span.start for span in every), default=0.0)
    events: list[Event] = []
    for rank in sorted({compile.rank for compile in trace.compiles}):
        events.append(_name("process_name", rank + 1, 0, f"rank {rank}"))
    for track, compile in enumerate(trace.compiles, 1):
        if compile.id not in spans:
            continue
        events.append(
            _name("thread_name", compile.rank + 1, track, f"{compile.id} {compile.function}")
        )
        for span in sorted(spans[compile.id], key=lambda span: (span.start, -span.end)):
            start, end = round((span.start - zero) * 1e6), round((span.end - zero) * 1e6)
            events.append(
                {"name": span.name, "cat": span.phase, "ph": "X", "ts": start, "dur": end - start}
                | {"pid": compile.rank + 1, "tid": track}
            )
    end_us = (max((span.end for span in every), default=0.0) - zero) * 1e6
    for track, graph in enumerate(trace.graphs, len(trace.compiles) + 1):
        if graph.total_us:
            events += _mean_run(graph, track, round(end_us))
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _mean_run(graph: Graph, track: int, start: float) -> Iterator[Event]:
    """Only means are kept, so the calls are laid end to end, after the last compile."""
    yield _name("thread_name", graph.rank + 1, track, f"{graph.id}: a mean run")
    for call in graph.calls:
        if call.time_us is None:
            continue
        length = round(call.time_us, 3)
        lines = [f"{source.file}:{source.line}" for source in call.sources[:3]]
        yield (
            {"name": call.kernel, "cat": "kernel", "ph": "X", "ts": start, "dur": length}
            | {"pid": graph.rank + 1, "tid": track}
            | {
                "args": {
                    "lines": lines,
                    "runs": call.runs,
                    "bytes": call.bytes,
                    "flops": call.flops,
                }
            }
        )
        start = round(start + length + 0.001, 3)


def _name(kind: str, process: int, track: int, name: str) -> Event:
    return {"name": kind, "ph": "M", "pid": process, "tid": track, "args": {"name": name}}
