"""Write one process's part of a trace folder, each file atomically."""

from __future__ import annotations

import itertools
import json
import linecache
import shutil
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .._common.files import folder_lock, write_atomic
from . import layout, storage
from .folder import list_process
from .liveness import InUse
from .model import Compile, Gap, Graph, Process
from .places import measured_files
from .times import Memory, RunTime, Span, Times


class Writer:
    def __init__(
        self, folder: Path, process: Process, rank: int | None, *, sources: bool, live: bool
    ) -> None:
        """Give `process` a name that no other of the launch has. `rank` is None outside a job.

        A `live` process can be killed at any time, so it lists each part as soon as it exists.
        """
        self._folder, self.process, self._live = folder, process, live
        self._listed: set[str] = set()
        self._in_use: InUse | None = None
        self._keep_sources = sources
        self._copied: set[str] = set()
        if rank is None:
            names = (f"p{number}" for number in itertools.count())
        else:
            names = (f"rank{rank}" + (f".{n}" if n > 1 else "") for n in itertools.count(1))
        with folder_lock(folder):
            name = next(name for name in names if not self._process_path(name).exists())
            process.name, process.rank = name, rank or 0
            self.write_process()
            if live:
                list_process(folder, name)
                # The process may outlive the command that started it.
                self._in_use = InUse(folder)
        self.prefix = "" if name == "p0" else f"{name}-"

    def close(self) -> None:
        if self._in_use:
            self._in_use.release()

    def add_gap(self, gap: Gap) -> None:
        if gap not in self.process.gaps:
            self.process.gaps.append(gap)
            self.write_process()

    def write_process(self) -> None:
        storage.write(self._process_path(self.process.name), self.process)

    def write_metrics(self, compile_id: str, metrics: Mapping[str, object], backward: bool) -> None:
        name = f"backward_{layout.METRICS_FILE}" if backward else layout.METRICS_FILE
        known = {key: value for key, value in metrics.items() if value is not None}
        write_atomic(
            self.compile_folder(compile_id) / name, json.dumps(known, indent=1, default=repr)
        )

    def write_timeline(self, compile_id: str, spans: Sequence[Span]) -> None:
        if spans:
            storage.write(self.compile_folder(compile_id) / layout.TIMELINE_FILE, spans)

    def write_compile(self, compile: Compile) -> None:
        folder = self.compile_folder(compile.id)
        if folder.exists():
            storage.write(folder / layout.COMPILE_FILE, compile)
        else:
            _write_folder(folder, {layout.COMPILE_FILE: storage.encode(compile)})
        if compile.id not in self._listed:
            self._listed.add(compile.id)
            self.process.compiles.append(compile.id)
            if self._live:
                self.write_process()
        places = (compile, compile.recompile, compile.failure, *compile.graph_breaks)
        self._copy_sources(place.file for place in places if place and place.file)
        self._copy_sources(size.file for size in compile.fixed_sizes)

    def write_graph(self, graph: Graph, files: Mapping[str, str | bytes]) -> None:
        self._copy_sources({frame.file for origin in graph.origins for frame in origin.stack})
        contents = {**files, layout.GRAPH_FILE: storage.encode(graph)}
        _write_folder(self.graph_folder(graph.id), contents)

    def write_times(self, graph_id: str, times: Times) -> None:
        storage.write(self.graph_folder(graph_id) / layout.TIMES_FILE, times)

    def write_measured(self, measured: RunTime | Memory) -> None:
        if isinstance(measured, RunTime):
            self.process.run_time = measured
        else:
            self.process.memory = measured
        self._copy_sources(measured_files(self.process))
        self.write_process()

    def graph_folder(self, graph_id: str) -> Path:
        return self._folder / layout.GRAPHS / graph_id

    def compile_folder(self, compile_id: str) -> Path:
        return self._folder / layout.COMPILES / compile_id

    def _process_path(self, name: str) -> Path:
        return self._folder / layout.PROCESSES / f"{name}.json"

    def _copy_sources(self, files: Iterable[str]) -> None:
        if not self._keep_sources:
            return
        for file in set(files) - self._copied:
            self._copied.add(file)
            # linecache knows a file's declared encoding, and the text of notebook cells.
            linecache.checkcache(file)
            if lines := linecache.getlines(file):
                write_atomic(layout.source_path(self._folder, file), "".join(lines))


def _write_folder(folder: Path, files: Mapping[str, str | bytes]) -> None:
    temporary = folder.with_name(f".tmp-{uuid.uuid4().hex[:12]}")
    try:
        for name, content in files.items():
            write_atomic(temporary / name, content)
        temporary.rename(folder)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
