"""Runs the user's program with the checks in it, and collects what its processes report."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from os import environ
from pathlib import Path

import msgspec
import psutil

from .._case.watching import (
    OPTIONS_FILE,
    RUN_VARIABLE,
    WORKAROUND_FILE,
    Checked,
    Fault,
    Log,
    RecordedCall,
    Spot,
    Watch,
)
from .._common.programs import python_path_with, run_program

_BOOT = str(Path(__file__).parents[1] / "_boot")
POLL_SECONDS = 0.1
# How long the other processes get to reach the same point, once one has seen enough.
GRACE_SECONDS = 2


@dataclass
class Run:
    exit_code: int | None  # negative for a signal, and None if it was stopped
    seconds: float = 0
    timed_out: bool = False
    hung: bool = False  # in compiled code
    graphs: list[Checked] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    functions: int = 0
    died_in: list[Spot] = field(default_factory=list)
    calls: list[RecordedCall] = field(default_factory=list)


def run_to_end(arguments: list[str], options: Watch) -> Run:
    """The program keeps its streams, and gets the signals that this process does."""
    with _prepared(options) as (folder, variables):
        return _collect(folder, Run(run_program(arguments, variables)))


def run_until_enough(
    arguments: list[str], options: Watch, seconds: float, output: Path | None, workaround: str = ""
) -> Run:
    """With an `output` file, the program gets no input and writes there."""
    with ExitStack() as stack:
        folder, variables = stack.enter_context(_prepared(options))
        if workaround:
            (folder / WORKAROUND_FILE).write_text(workaround, "utf-8")
        if options.mode != "graphs":
            variables["PYTHONHASHSEED"] = environ.get("PYTHONHASHSEED", "0")
        file = stack.enter_context(output.open("wb")) if output else None
        started = time.monotonic()
        process = psutil.Popen(
            [sys.executable, *arguments],
            env={**environ, **variables},
            stdin=subprocess.DEVNULL if file else None,
            stdout=file,
            stderr=file,
        )
        run, end, enough = Run(None), started + seconds, False
        try:
            while (code := process.poll()) is None and time.monotonic() < end:
                time.sleep(POLL_SECONDS)
                if options.timeout and _hangs(folder, options.timeout):
                    run.hung = True
                    break
                if not enough and (enough := any(folder.glob("*.enough"))):
                    end = time.monotonic() + GRACE_SECONDS * (len([*folder.glob("*.log")]) > 1)
        finally:
            _kill(process)
        run.exit_code, run.timed_out = code, code is None and not (enough or run.hung)
        run.seconds = time.monotonic() - started
        return _collect(folder, run)


@contextmanager
def _prepared(options: Watch) -> Iterator[tuple[Path, dict[str, str]]]:
    with tempfile.TemporaryDirectory(prefix="aoti-minifier-", ignore_cleanup_errors=True) as folder:
        Path(folder, OPTIONS_FILE).write_bytes(msgspec.json.encode(options))
        yield Path(folder), {RUN_VARIABLE: folder, "PYTHONPATH": python_path_with(_BOOT)}


def _hangs(folder: Path, seconds: float) -> bool:
    marks = (file.stat() for file in folder.glob("*.busy"))
    return any(mark.st_size and mark.st_mtime < time.time() - seconds for mark in marks)


def _kill(process: psutil.Popen) -> None:
    """No gentler signal, on which the program might save a checkpoint over the user's."""
    family = []
    if process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


def _collect(folder: Path, run: Run) -> Run:
    for file in sorted(folder.glob("*.log")):
        log = msgspec.json.decode(file.read_bytes(), type=Log)
        run.graphs += log.graphs
        run.faults += log.faults
        run.gaps += [gap for gap in log.gaps if gap not in run.gaps]
        run.functions += log.functions
    for file in folder.glob("*.unwatched"):
        run.gaps.append(f"a process in which the checks cannot run: {file.read_text('utf-8')}")
    for file in sorted(folder.glob("*.busy")):
        with suppress(msgspec.DecodeError):
            run.died_in.append(msgspec.json.decode(file.read_bytes(), type=Spot))
    for file in sorted(folder.glob("*.calls")):
        lines = file.read_bytes().split(b"\n")[:-1]
        run.calls += [msgspec.json.decode(line, type=RecordedCall) for line in lines]
    return run
