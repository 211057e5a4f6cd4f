"""Name and quote the source lines of a trace."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from .layout import source_path
from .model import Process, Trace
from .storage import read_text


class Places:
    """The source files of a trace: their shortest distinct names, and their saved text."""

    def __init__(self, trace: Trace, folder: Path) -> None:
        self._folder = folder
        self._lines: dict[str, list[str] | None] = {}
        files = [f.file for graph in trace.graphs for o in graph.origins for f in o.stack]
        for events in (trace.graph_breaks, trace.recompiles, trace.failures, trace.compiles):
            files += [event.file for event in events if event.file]
        files += [size.file for compile in trace.compiles for size in compile.fixed_sizes]
        files += [file for process in trace.processes for file in measured_files(process)]
        self.files = list(dict.fromkeys(files))
        endings = {file: _endings(file) for file in self.files}
        uses = Counter(end for ends in endings.values() for end in ends)
        self._names = {
            file: next((end for end in ends if uses[end] == 1), file)
            for file, ends in endings.items()
        }

    def name(self, file: str) -> str:
        return self._names.get(file, file)

    def place(self, file: str | None, line: int | None) -> str:
        return "no source line" if file is None else f"{self.name(file)}:{line or '?'}"

    def lines(self, file: str) -> list[str] | None:
        if file not in self._lines:
            text = read_text(source_path(self._folder, file))
            self._lines[file] = None if text is None else text.split("\n")
        return self._lines[file]

    def code(self, file: str | None, line: int | None) -> str:
        lines = self.lines(file) if file else None
        return lines[line - 1].strip() if lines and line and 0 < line <= len(lines) else ""


def measured_files(process: Process) -> list[str]:
    """The source files that its times and its memory name."""
    files: list[str | None] = []
    if time := process.run_time:
        files += [item.file for item in time.lines] + [item.file for item in time.shapes]
        files.append(time.steps.file if time.steps else None)
    if memory := process.memory:
        files += [memory.peak_file, *(item.file for item in memory.lines)]
    return list(filter(None, files))


def _endings(file: str) -> list[str]:
    parts = re.split(r"[/\\]", file)
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
