"""One self-contained page.

The page is a fixed shell and script. All of the trace travels as gzipped JSON in base64, which no
text of the user's can break out of, and a graph's code and diagrams are unpacked only when shown.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from .._analysis import account, remedies
from .._analysis.findings import findings, why_no_times
from .._analysis.ranks import Ranks
from .._analysis.totals import Total, Totals, compile_phases
from .._format import layout, storage
from .._format.gaps import incomplete_note
from .._format.model import Call, Compile, Graph, Source
from .._format.places import Places
from .._format.times import Memory, RunTime
from .._parsing.operators import is_view
from . import measured
from .diagrams import STYLES, Part
from .templates import render_page

_SCRIPTS = (
    "dom.js",
    "state.js",
    "table.js",
    "graph.js",
    "selection.js",
    "listing.js",
    "measured.js",
    "roofline.js",
    "summary.js",
    "kernels.js",
    "details.js",
    "explore.js",
    "diagrams.js",
    "search.js",
    "main.js",
)
_PLACES = 5


@dataclass(frozen=True)
class Drawing:
    graph_id: str
    part: Part
    svg: str | None = None
    problem: str | None = None


def render_report(ranks: Ranks, folder: Path, places: Places, drawings: Sequence[Drawing]) -> str:
    trace = ranks.deduplicated
    data = _Data(ranks, folder, places)
    blobs: dict[str, object] = {"trace": data.overview(drawings)}
    for index, graph in enumerate(trace.graphs):
        blobs[f"graph-{index}"] = data.listings(graph, folder / layout.GRAPHS / graph.id)
    for index, drawing in enumerate(drawings):
        if drawing.svg:
            blobs[f"drawing-{index}"] = drawing.svg
    page = resources.files(__package__) / "page"
    script = "\n".join((page / name).read_text("utf-8") for name in _SCRIPTS)
    return render_page(
        "report.html",
        (),
        command=shlex.join(trace.command),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        blobs={name: _pack(value) for name, value in blobs.items()},
    )


def _pack(value: object) -> str:
    return base64.b64encode(gzip.compress(storage.encode(value), 6, mtime=0)).decode()


class _Data:
    """A call is named by its index in the whole trace, and a file by its index in `files`."""

    def __init__(self, ranks: Ranks, folder: Path, places: Places) -> None:
        self._ranks, self._folder, self._places = ranks, folder, places
        self._trace = trace = ranks.deduplicated
        self._totals = Totals(trace)
        self._files = {file: index for index, file in enumerate(places.files)}
        self._graphs = {graph.id: index for index, graph in enumerate(trace.graphs)}
        calls = (call for graph in trace.graphs for call in graph.calls)
        self._calls = {id(call): index for index, call in enumerate(calls)}

    def overview(self, drawings: Sequence[Drawing]) -> dict[str, Any]:
        trace, totals, places = self._trace, self._totals, self._places
        notes = [self._ranks.note, why_no_times(trace, totals), incomplete_note(trace)]
        gaps = [(gap.part, gap.reason) for gap in trace.gaps]
        gaps += dict.fromkeys(("diagrams", d.problem) for d in drawings if d.problem)
        return {
            "timed": totals.timed,
            "unit": totals.unit,
            "imported": trace.imported,
            "whole": totals.whole,
            "peaks": {c.device or "": c.peaks for g in trace.graphs for c in g.calls if c.peaks},
            "notes": list(filter(None, notes)),
            "gaps": gaps,
            "processes": [{"torch": p.torch, "python": p.python} for p in trace.processes],
            "runTime": trace.run_time and self._run_time(trace.run_time),
            "memory": trace.memory and self._memory(trace.memory),
            "files": [
                {"path": file, "name": places.name(file), "lines": places.lines(file)}
                for file in places.files
            ],
            "findings": findings(trace, totals, self._ranks.differences),
            "breaks": [
                {**asdict(found), "remedy": remedies.for_break(found.reason)}
                for found in trace.graph_breaks
            ],
            "recompiles": trace.recompiles,
            "failures": trace.failures,
            "compiles": [
                {"seconds": c.seconds, "name": ".".join(filter(None, (c.module, c.function)))}
                | {"id": c.id, "file": c.file, "line": c.line, "graphs": c.graphs}
                | {"files": self._files_of(c)}
                for c in trace.compiles
            ],
            "phases": compile_phases(trace),
            "graphs": [self._graph(graph) for graph in trace.graphs],
            "calls": [self._call(graph, call) for graph in trace.graphs for call in graph.calls],
            "kernels": [self._total(total, total.key[0]) for total in totals.kernels],
            "lines": [self._total(t, (self._files.get(t.key[0]), t.key[1])) for t in totals.lines],
            "modules": [self._total(total, total.key) for total in totals.modules],
            "layers": [self._total(total, total.key) for total in totals.layers],
            "unfusedGroups": [
                {"graph": self._graphs[group.graph.id], "count": group.count, "bytes": group.bytes}
                | {"pair": group.graph.unfused.index(group.example)}
                for group in totals.unfused_groups
            ],
            "legend": {kind: style.get("fillcolor") for kind, style in STYLES.items()},
            "drawings": [
                {
                    "graph": self._graphs[d.graph_id],
                    "diagram": d.part.diagram,
                    "calls": d.part.calls,
                }
                | {"number": d.part.number, "problem": d.problem}
                for d in drawings
            ],
        }

    def listings(self, graph: Graph, folder: Path) -> dict[str, Any]:
        return {
            "graph": storage.read_text(folder / layout.TRANSFORMED),
            "code": storage.read_text(folder / graph.code_file),
            "stacks": [[(self._files[f.file], f.line) for f in o.stack] for o in graph.origins],
            "origins": {node.name: node.origins for node in graph.nodes},
            "nodes": [(node.name, is_view(node.op)) for node in graph.nodes],
            "calls": [call.nodes for call in graph.calls],
            "steps": [(step.call, self._source(graph, step.source)) for step in graph.steps],
        }

    def _run_time(self, run: RunTime) -> dict[str, Any]:
        notes = [measured.steps(run, self._places), *measured.shapes(run, self._places)[:_PLACES]]
        return {
            "whole": measured.whole_time(run),
            "step": run.steps and run.steps.median_us,
            "parts": [
                {"part": c.part}
                | {
                    "name": account.NAMES[c.part],
                    "time": c.time_us,
                    "share": c.share,
                    "line": c.line,
                }
                for c in account.costs(run)
            ],
            "notes": notes + [measured.SLOWED] * bool(self._trace.memory),
        }

    def _memory(self, memory: Memory) -> dict[str, Any]:
        return {
            "peak": measured.peak(memory, self._places),
            "bytes": memory.peak_bytes,
            "place": {"file": memory.peak_file, "line": memory.peak_line},
            "roles": measured.roles(memory),
            "lines": memory.lines,
            "step": memory.step,
        }

    def _files_of(self, compile: Compile) -> list[str]:
        """Links to these work while the page is in its folder."""
        folders = [self._folder / layout.COMPILES / compile.id]
        folders += [self._folder / layout.GRAPHS / name for name in compile.graphs]
        files = (file for folder in folders for file in sorted(folder.rglob("*")))
        kept = (file for file in files if file.is_file() and file.suffix not in (".dot", ".svg"))
        return [file.relative_to(self._folder).as_posix() for file in kept]

    def _graph(self, graph: Graph) -> dict[str, Any]:
        origins = {node.name: node.origins for node in graph.nodes}

        def lines(call: Call) -> list[tuple[int, int]]:
            indices = {index for name in call.nodes for index in origins.get(name, ())}
            stacks = (graph.origins[index].stack for index in indices)
            return sorted({(self._files[f.file], f.line) for stack in stacks for f in stack})

        return {
            "id": graph.id,
            "ranks": self._ranks.of_graph(graph),
            "kind": graph.kind,
            "cached": graph.cached,
            "failed": graph.failed,
            "runs": graph.runs,
            "codeFile": graph.code_file,
            "callLines": [lines(call) for call in graph.calls],
            "autotuning": [
                {"op": a.op, "inputs": a.inputs, "choices": a.choices}
                | {"source": self._source(graph, a.source)}
                for a in graph.autotuning
            ],
            "unfused": [
                {"first": u.first, "second": u.second, "cause": u.cause, "reason": u.reason}
                | {"logged": u.logged, "bytes": u.bytes}
                | {"from": self._source(graph, u.first_source)}
                | {"to": self._source(graph, u.second_source)}
                for u in graph.unfused
            ],
        }

    def _call(self, graph: Graph, call: Call) -> dict[str, Any]:
        return {
            "graph": self._graphs[graph.id],
            "kernel": call.kernel,
            "kind": call.kind,
            "codeLine": call.code_line,
            "sources": [self._source(graph, source) for source in call.sources],
            "cost": self._totals.cost(call),
            "time": call.time_us,
            "runs": call.runs,
            "bytes": call.bytes,
            "flops": call.flops,
            "gb": call.gb_per_s,
            "gflops": call.gflops_per_s,
            "bound": call.bound,
            "device": call.device,
        }

    def _source(self, graph: Graph, source: Source | None) -> dict[str, Any] | None:
        if source is None:
            return None
        return {
            "file": self._files.get(source.file),
            "line": source.line,
            "module": None
            if self._trace.imported
            else self._totals.module_name(graph, source.module),
            "share": source.share,
            "inferred": source.inferred,
        }

    def _total(self, total: Total[Any], key: object) -> dict[str, Any]:
        return {
            "key": key,
            "cost": total.cost,
            "bytes": total.bytes,
            "flops": total.flops,
            "gb": total.gb_per_s,
            "gflops": total.gflops_per_s,
            "bound": total.bound,
            "backward": total.share_of("backward"),
            "calls": [self._calls[id(call)] for _, _, call in total.parts],
        }
