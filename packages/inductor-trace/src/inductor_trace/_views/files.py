"""Write the views that are files: the diagrams, and the report that holds them."""

from __future__ import annotations

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import graphviz
from filelock import FileLock

from .._analysis.ranks import Ranks
from .._common.files import write_atomic
from .._common.text import first_line
from .._format import layout, storage
from .._format.folder import read_manifest
from .._format.load import load
from .._format.places import Places
from . import diagrams
from .diagrams import Part
from .report import Drawing, render_report

_CALLS_DRAWN_ON_IMPORT = 200
_NO_DOT = "Graphviz's dot program is not installed, so the diagrams are only written as .dot files"


def write_views(folder: Path, everything: bool = False) -> list[str]:
    """Return what the user should be told. `everything` includes views that were left out."""
    manifest = read_manifest(folder)
    skip = frozenset() if everything else manifest.options.skip
    # Not the folder's own lock: a rank that starts late must not wait for another's layout.
    with FileLock(folder / ".views.lock"):
        ranks = Ranks(load(folder))
        trace = ranks.deduplicated
        places = Places(trace, folder)
        notes = []
        calls = sum(len(graph.calls) for graph in trace.graphs)
        if manifest.imported and not everything and calls > _CALLS_DRAWN_ON_IMPORT:
            skip |= {diagrams.FX}
            notes.append("this log is large, so run `inductor-trace report` to draw its diagrams")
        makers = {diagrams.SCHEDULER: diagrams.scheduler_parts, diagrams.FX: diagrams.fx_parts}
        parts = [
            (graph.id, part)
            for graph in trace.graphs
            for name, make in makers.items()
            if name not in skip
            for part in make(graph, places)
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            drawings = list(pool.map(lambda item: _draw(folder, *item), parts))
        if "report" not in skip:
            write_atomic(folder / layout.REPORT, render_report(ranks, folder, places, drawings))
    return [*notes, *dict.fromkeys(drawing.problem for drawing in drawings if drawing.problem)]


def _draw(folder: Path, graph_id: str, part: Part) -> Drawing:
    dot_file = folder / layout.GRAPHS / graph_id / f"{part.stem}.dot"
    svg_file = dot_file.with_suffix(".svg")
    if storage.read_text(dot_file) != part.source:
        svg_file.unlink(missing_ok=True)
        write_atomic(dot_file, part.source)
    if svg := storage.read_text(svg_file):
        return Drawing(graph_id, part, svg)
    if shutil.which("dot") is None:
        return Drawing(graph_id, part, problem=_NO_DOT)
    try:
        svg = graphviz.pipe_string("dot", "svg", part.source, encoding="utf-8", quiet=True)
    except (graphviz.CalledProcessError, graphviz.ExecutableNotFound, OSError) as error:
        reason = first_line(str(getattr(error, "stderr", None) or error))
        return Drawing(graph_id, part, problem=f"dot could not lay out a diagram: {reason}")
    write_atomic(svg_file, svg)
    return Drawing(graph_id, part, svg)
