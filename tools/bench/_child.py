"""What a command costs, with all its children."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Usage:
    exit_code: int
    output: str
    errors: str
    seconds: float
    cpu_seconds: float
    peak_mb: float


def python_memory(root: psutil.Process) -> int:
    """Bytes held by the Python processes of a tree. A page that several share counts once."""
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                if "python" in Path(process.exe()).name:
                    total += process.memory_full_info().pss
    return total


def measure(
    *command: object,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    check: bool = True,
    summed: bool = False,
) -> Usage:
    """The peak is that of the largest process, or if `summed` that of `python_memory`."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start, peak = time.perf_counter(), 0
        words, variables = list(map(str, command)), {**os.environ, **(env or {})}
        process = psutil.Popen(words, stdout=output, stderr=errors, env=variables, cwd=cwd)
        while not (ended := os.wait4(process.pid, os.WNOHANG if summed else 0))[0]:
            peak = max(peak, python_memory(process))
            time.sleep(0.25)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        printed, complaints = (file.read().decode(errors="replace") for file in (output, errors))
    _, status, usage = ended
    if check and status:
        raise RuntimeError(f"{words} failed:\n{complaints[-3000:]}")
    return Usage(
        exit_code=os.waitstatus_to_exitcode(status),
        output=printed,
        errors=complaints,
        seconds=seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_mb=peak / 1e6 if summed else usage.ru_maxrss / 1e3,
    )
