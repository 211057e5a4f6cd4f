"""Compile one graph of a trace again, and compare."""

from __future__ import annotations

import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from .._analysis.diff.model import Diff
from .._analysis.diff.side import Side
from .._analysis.diff.traces import compare_graphs, setting_changes
from .._common.modules import ModuleError, load_module
from .._common.text import error_line
from .._format import layout, storage
from .._format.load import load
from .._format.model import Graph, Trace
from .._format.recipe import Recipe
from .._format.storage import TraceError
from .._recording.record import record

_SKIPPED = ("sources", "report", "graph_diagram", "orig_fx_graph_diagram")
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 4, 200, 2.0
_SIZE = re.compile(r"^(s\d+) = (\d{1,18})$", re.MULTILINE)


def find_graph(trace: Trace, name: str) -> Graph:
    """`name` is a graph's id, or a part of exactly one id."""
    found = [graph for graph in trace.graphs if graph.id == name]
    found = found or [graph for graph in trace.graphs if name in graph.id]
    if len(found) != 1:
        ids = [graph.id for graph in found or trace.graphs]
        listed = ", ".join(ids[:12]) + (", ..." if len(ids) > 12 else "")
        problem = f"{name!r} matches several graphs" if found else f"there is no graph {name!r}"
        raise TraceError(f"{problem}; the trace has {listed or 'none'}")
    return found[0]


def replay(
    trace: Trace,
    folder: Path,
    graph: Graph,
    configs: Sequence[str],
    modules: Sequence[str],
    output: Path,
    force: bool,
) -> tuple[Diff, Diff | None]:
    """How the graph now differs from the stored one, and how `configs` then change it.

    `output` gets the trace of the one or two compiles.
    """
    home = folder / layout.GRAPHS / graph.id
    text = storage.read_text(home / layout.READABLE)
    if text is None:
        raise TraceError(f"{graph.id} cannot be replayed: the trace lacks its fx_graph_readable.py")
    try:
        for module in modules:
            load_module(module)
    except ModuleError as error:
        raise TraceError(str(error)) from error
    from . import compile as compiler

    stored, left_out = compiler.stored_settings(graph.settings)
    given = dict(map(compiler.given_setting, configs))
    notes = [f"The setting {name} cannot be applied here." for name in left_out]
    recipe = _recipe(home, notes)
    with record(output, profile=True, skip=_SKIPPED, force=force):
        try:
            saved = compiler.load_inputs(home / layout.INPUTS_FILE)
            runs = [
                compiler.compile_again(text, recipe, graph.kind, settings, saved)
                for settings in ([stored, stored | given] if given else [stored])
            ]
        except Exception as error:
            cause = str(error) if isinstance(error, TraceError) else error_line(error)
            raise TraceError(f"{graph.id} cannot be replayed: {cause}") from error
        notes += _run_interleaved(runs, bool(saved))
    if (folder / layout.SOURCES).is_dir():
        shutil.copytree(folder / layout.SOURCES, output / layout.SOURCES, dirs_exist_ok=True)
    again = load(output)
    side = Side(again, output)
    first, *second = (replace(found, id=graph.id) for found in again.graphs)
    pair = (graph, first) if recipe.operators else (_unnamed(graph), _unnamed(first))
    same = compare_graphs(Side(trace, folder), pair[0], side, pair[1])
    kernels = tuple(change for change in same.changes if change.subject == "kernel")
    same = replace(same, changes=kernels, notes=tuple(notes))
    if not second:
        return same, None
    old = {name: repr(stored.get(name, compiler.current_value(name))) for name in given}
    settings = setting_changes(old, {name: repr(value) for name, value in given.items()})
    changed = compare_graphs(side, first, side, second[0])
    return same, replace(changed, changes=(*settings, *changed.changes))


def _recipe(home: Path, notes: list[str]) -> Recipe:
    if (home / layout.REPLAY_FILE).exists():
        return storage.read(home / layout.REPLAY_FILE, Recipe)
    notes.append("This trace lacks what kernels are named after, so their names are not compared.")
    script = storage.read_text(home / layout.RUNNABLE) or ""
    return Recipe(sizes={name: int(size) for name, size in _SIZE.findall(script)})


def _run_interleaved(runs: Sequence[Callable[[], object]], has_inputs: bool) -> list[str]:
    """The runs alternate, so that a busy machine slows them all equally."""
    start = time.monotonic()
    try:
        for count in range(_MOST_RUNS):
            if count >= _FEWEST_RUNS and time.monotonic() - start > _SECONDS:
                break
            for run in runs:
                run()
    except Exception as error:
        hint = "" if has_inputs else " on random inputs (run --save-inputs keeps real ones)"
        return [f"It compiled, but did not run{hint}: {error_line(error)}"]
    return []


def _unnamed(graph: Graph) -> Graph:
    calls = (
        c if c.kind in ("extern", "fallback") else replace(c, kernel=c.kind) for c in graph.calls
    )
    return replace(graph, calls=tuple(calls))
