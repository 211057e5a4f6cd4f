"""Read a trace folder into the typed model. Nothing in the folder is run or unpickled."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import asdict, replace

from . import layout
from .archive import opened
from .folder import Manifest, read_manifest
from .gaps import Missing
from .model import Compile, Gap, Graph, GraphBreak, Process, Trace
from .storage import TraceError, read
from .times import Times


def load(folder: str | os.PathLike[str]) -> Trace:
    """Return the trace in `folder`, which may also be an archive that `pack` wrote.

    Raises `TraceError` if it is missing, damaged or of a newer format.
    """
    with opened(Path(folder)) as root:
        return _load(root)


def _load(root: Path) -> Trace:
    manifest = read_manifest(root)
    # Each list is read before what it lists, so a run that still writes loses nothing here.
    processes = [read(path, Process) for path in _entries(root / layout.PROCESSES, ".json")]
    processes.sort(key=lambda process: process.rank)
    compiles = [
        read(path / layout.COMPILE_FILE, Compile) for path in _entries(root / layout.COMPILES)
    ]
    compiles.sort(key=lambda compile: (compile.rank, compile.started or math.inf))
    graphs = _graphs(root, compiles)
    gaps = [
        *_lost(manifest, processes, compiles, graphs),
        *manifest.gaps,
        *(gap for process in processes for gap in process.gaps),
        *_unfinished(manifest, compiles),
        *_absent_ranks(manifest, processes, compiles),
    ]
    return Trace(
        format=manifest.format,
        command=manifest.command,
        exit_code=manifest.exit_code,
        profiled=manifest.options.profile,
        imported=manifest.imported,
        graphs=graphs,
        graph_breaks=_merge_breaks(b for compile in compiles for b in compile.graph_breaks),
        recompiles=tuple(compile.recompile for compile in compiles if compile.recompile),
        failures=tuple(compile.failure for compile in compiles if compile.failure),
        compiles=tuple(compiles),
        processes=tuple(processes),
        gaps=tuple(dict.fromkeys(gaps)),
    )


def _lost(
    manifest: Manifest, processes: list[Process], compiles: list[Compile], graphs: Iterable[Graph]
) -> Iterator[Gap]:
    """What one file of the trace names, and the folder lacks."""
    # An older trace has no lists, but whatever compiled was a process.
    named = manifest.processes or (["that compiled"] if compiles and not processes else [])
    for name in sorted(set(named) - {process.name for process in processes}):
        yield Gap(Missing.PROCESS.part(name), f"its file is missing from {layout.PROCESSES}/")
    named = [name for process in processes for name in process.compiles]
    named += [graph.compile_id for graph in graphs if graph.compile_id]
    for name in sorted(set(named) - {compile.id for compile in compiles}):
        yield Gap(Missing.COMPILE.part(name), f"its folder is missing from {layout.COMPILES}/")


def _unfinished(manifest: Manifest, compiles: list[Compile]) -> Iterator[Gap]:
    ended = "log" if manifest.imported else "process"
    for compile in compiles:
        if not compile.finished:
            part = Missing.END_OF_COMPILE.part(compile.id, compile.function)
            yield Gap(part, f"the {ended} ended before it finished")
    if manifest.exits < manifest.starts:
        yield Gap(Missing.END_OF_PROGRAM.part(), "it is still running, or was killed")


def _absent_ranks(
    manifest: Manifest, processes: list[Process], compiles: list[Compile]
) -> Iterator[Gap]:
    """A rank that has begun in this folder is not absent, even if it has compiled nothing."""
    size = max((process.world_size or 0 for process in processes), default=0)
    present = max(manifest.starts, len({compile.rank for compile in compiles}))
    # A `record` block that one rank enters is about that rank alone.
    is_one_block = manifest.exit_code is None and present <= 1
    if present < size and not is_one_block:
        reason = "they compiled nothing, were not traced, or wrote to another folder"
        yield Gap(Missing.RANKS.part(size - present, size), reason)


def _entries(folder: Path, suffix: str | None = None) -> list[Path]:
    """Subfolders, or files with `suffix`. Unfinished writes and hidden files are skipped."""
    return [
        path
        for path in sorted(folder.glob("*"))
        if not path.name.startswith(".") and (path.suffix == suffix if suffix else path.is_dir())
    ]


def _graphs(root: Path, compiles: list[Compile]) -> tuple[Graph, ...]:
    folders = {path.name: path for path in _entries(root / layout.GRAPHS)}
    listed = [name for compile in compiles for name in compile.graphs]
    if missing := [name for name in listed if name not in folders]:
        raise TraceError(f"the trace is damaged: {root} has lost the graph {missing[0]!r}")
    # A process can be killed between writing a graph and listing it.
    return tuple(_graph(folders[name]) for name in dict.fromkeys([*listed, *folders]))


def _graph(folder: Path) -> Graph:
    graph = replace(read(folder / layout.GRAPH_FILE, Graph), id=folder.name)
    if not _is_consistent(graph):
        raise TraceError(f"the trace is damaged: {folder / layout.GRAPH_FILE} contradicts itself")
    if not (folder / layout.TIMES_FILE).exists():
        return graph
    times = read(folder / layout.TIMES_FILE, Times)
    if len(times.calls) != len(graph.calls):
        raise TraceError(
            f"the trace is damaged: {folder / layout.TIMES_FILE} does not fit the graph"
        )
    calls = tuple(
        replace(
            call,
            **asdict(time),
            quick_us=time.time_us and times.spread and time.time_us * times.spread[0],
            peaks=times.peaks.get(call.device or "cpu"),
        )
        for call, time in zip(graph.calls, times.calls, strict=True)
    )
    return replace(graph, runs=times.runs, spread=times.spread, calls=calls)


def _is_consistent(graph: Graph) -> bool:
    def within(indices: Iterable[int | None], items: tuple[object, ...]) -> bool:
        return all(index is None or 0 <= index < len(items) for index in indices)

    return (
        graph.code_file in (layout.PYTHON_CODE, layout.CPP_CODE)
        and all(origin.stack for origin in graph.origins)
        and within((index for node in graph.nodes for index in node.origins), graph.origins)
        and within((step.call for step in graph.steps), graph.calls)
        and within((index for step in graph.steps for index in step.inputs), graph.steps)
        and within((i for pair in graph.unfused for i in (pair.first, pair.second)), graph.calls)
    )


def _merge_breaks(breaks: Iterable[GraphBreak]) -> tuple[GraphBreak, ...]:
    """One entry a place and reason: Dynamo meets a break again in each enclosing function."""
    merged: dict[tuple[str | None, int | None, str], GraphBreak] = {}
    for new in breaks:
        key = (new.file, new.line, new.reason)
        if old := merged.get(key):
            new = replace(old, count=old.count + 1, runs_eager=old.runs_eager or new.runs_eager)
        merged[key] = new
    return tuple(merged.values())
