"""Runs an unmodified program, and saves each graph on which a compiler fails."""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path

from .._case.watching import ACCURACY, Watch
from .._errors import InputError
from .._output.diagnosis import checked_lines
from .._output.folder import REPRO, next_step
from .._queries.program import run_to_end
from .capture import check_level


def watch_program(arguments: list[str], out: Path, level: int, force: bool) -> int:
    """Returns the exit code of `python ARGUMENTS`, or 1 for 0 if a result was wrong."""
    check_level(level)
    out = out.resolve()  # the program may change its working directory
    _make_room(out, force)
    run = run_to_end(arguments, Watch(level=level, cases=str(out)))
    lines = list(checked_lines(run.graphs, run.gaps)) if level == ACCURACY else []
    if run.functions and level == ACCURACY:
        lines.append("Not checked: Dynamo's own tracing, which `diagnose` checks.")
    # What was said at the time may be far above, behind a traceback.
    lines += [f"{f.kind} failure in {f.spot.place}: {f.message}" for f in run.faults]
    lines += [f"saved a case; continue with: {next_step(case, level)}" for case in _cases(out)]
    for line in lines:
        print(f"aoti-minifier: {line}", file=sys.stderr)
    wrong = any(fault.kind == "accuracy" for fault in run.faults)
    return run.exit_code or int(wrong)


def _cases(out: Path) -> list[Path]:
    names = re.compile(r"(aoti|inference|forward|backward|function)-\d+")
    folders = [path for path in sorted(out.glob("*")) if names.fullmatch(path.name)]
    return [folder for folder in folders if (folder / REPRO).exists()]


def _make_room(out: Path, force: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder")
    cases = _cases(out)
    if any(path not in cases and not path.name.endswith("-minified") for path in out.glob("*")):
        raise InputError(f"{out} holds other files; choose a new or empty folder")
    if cases and not force:
        raise InputError(f"{out} holds earlier cases; --force replaces them")
    for case in cases:
        shutil.rmtree(case)
