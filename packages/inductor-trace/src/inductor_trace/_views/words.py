"""How numbers and places are written in every view."""

from __future__ import annotations

import re
import signal
from collections import Counter
from pathlib import Path

from .._folder import read_text, source_path
from .._model import Trace


def duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{_digits(microseconds / size)} {unit}"
    return f"{_digits(microseconds)} us"


def size(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{_digits(count / factor)} {unit}"
    return f"{count:.0f} B"


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def clip(text: str, width: int) -> str:
    """Shorten in the middle, since the end of a kernel's name tells it from the others."""
    return text if len(text) <= width else f"{text[: width - 7]}…{text[-6:]}"


def ending(exit_code: int | None) -> str | None:
    """How the program ended, if not well."""
    if not exit_code:
        return None
    if exit_code > 0:
        return f"the program exited with code {exit_code}"
    return f"the program was killed by signal {-exit_code} ({_signal_name(-exit_code)})"


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), "unknown")


class Places:
    """The source files of a trace: their shortest distinct names, and their saved text."""

    def __init__(self, trace: Trace, folder: Path) -> None:
        self._folder = folder
        self._lines: dict[str, list[str] | None] = {}
        files = [f.file for graph in trace.graphs for o in graph.origins for f in o.stack]
        for events in (trace.graph_breaks, trace.recompiles, trace.failures, trace.compiles):
            files += [event.file for event in events if event.file]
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


def _endings(file: str) -> list[str]:
    parts = re.split(r"[/\\]", file)
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]
