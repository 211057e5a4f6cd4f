"""The folder of `-o`. Each check is noted as it ends, so that a run that was stopped can resume."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import Timeout

from .._checking.results import Check, Report
from .._common.files import folder_lock, write_atomic
from . import as_json, scorecard

RESULTS, PAGE, _PROGRESS, _SCRIPTS = "results.json", "scorecard.html", "progress.jsonl", "scripts"


class Folder:
    """`done` are the checks of an unfinished run with the same `settings`."""

    def __init__(self, path: Path, settings: dict[str, Any], force: bool) -> None:
        self.path = path
        self.done: dict[str, Check] = {}
        header, file = json.dumps(settings), path / _PROGRESS
        if file.exists() and not force:
            first, *lines = file.read_bytes().splitlines() or [b""]
            if first != header.encode():
                raise ValueError(
                    f"{path} has an unfinished run with other settings, or of other code; "
                    "--force starts over"
                )
            for line in lines:
                with suppress(ValueError, TypeError):  # It was stopped within this line.
                    check = Check(**json.loads(line))
                    self.done[check.name] = check
        elif (path / RESULTS).exists() and not force:
            raise ValueError(f"{path} has the results of an earlier run; --force replaces them")
        write_atomic(file, "".join([f"{header}\n", *map(_line, self.done.values())]))

    def note(self, check: Check) -> None:
        with (self.path / _PROGRESS).open("a", encoding="ascii") as file:
            file.write(_line(check))

    def finish(self, report: Report) -> None:
        names = {check.name for check in report.checks}
        with suppress(OSError, ValueError):
            names |= {check.name for check in as_json.read(self.path / RESULTS).checks}
        for file in (self.path / _SCRIPTS).glob("*.py"):
            if file.stem in names:  # The user may keep more beside them.
                file.unlink()
        for check in report.checks:
            if check.failed:
                write_script(self.path, check)
        write_atomic(self.path / RESULTS, as_json.dumps(report))
        write_atomic(self.path / PAGE, scorecard.page([report]))
        (self.path / _PROGRESS).unlink()


@contextmanager
def opened(path: Path, settings: dict[str, Any], force: bool) -> Iterator[Folder]:
    path.mkdir(parents=True, exist_ok=True)
    names = {entry.name for entry in path.iterdir() if not entry.name.startswith(".")}
    is_unfinished = _PROGRESS in names and names <= {RESULTS, PAGE, _PROGRESS, _SCRIPTS}
    if names and not (is_unfinished or {RESULTS, PAGE} <= names):
        raise ValueError(f"{path} has other files, such as {min(names)}; name a new folder")
    try:
        with folder_lock(path).acquire(blocking=False):
            yield Folder(path, settings, force)
    except Timeout:
        raise ValueError(f"another run is writing to {path}") from None


def write_script(folder: Path, check: Check) -> Path:
    file = folder / _SCRIPTS / f"{check.name}.py"
    if check.program:
        write_atomic(file, check.program)
    return file


def _line(check: Check) -> str:
    return json.dumps(asdict(check)) + "\n"
