"""Runs jobs, each in a process of its own, until a deadline."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .environment import missing
from .outcomes import Ended, Reader, Status, by_exit_code

KEPT_CHARACTERS = 20_000
# As `python`, but a crash or an abort leaves no core file.
_WITHOUT_CORE = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable]


@dataclass(frozen=True)
class Job:
    name: str
    arguments: tuple[str, ...]
    """Those of `python`."""
    needs: tuple[str, ...] = ()
    read: Reader = by_exit_code
    seconds: float = 180
    """After this long it counts as hung."""
    obstacle: str = ""
    """Why it cannot run here, if that is known."""
    optional: bool = False
    """It is not the toolkit's, so its failure only makes it unavailable."""


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    summary: str
    seconds: float = 0
    stdout: str = ""
    stderr: str = ""


class _Process:
    def __init__(self, job: Job, scratch: Path, environment: Mapping[str, str]) -> None:
        self.job, self._started = job, time.monotonic()
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        with (self._folder / "stdout").open("w") as out, (self._folder / "stderr").open("w") as err:
            self._process = subprocess.Popen(
                [*_WITHOUT_CORE, *job.arguments],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=self._folder,
                env=environment,
                start_new_session=True,
            )

    def result(self, deadline: float) -> Result | None:
        """None while it may run on."""
        code, seconds = self._process.poll(), time.monotonic() - self._started
        is_hung = code is None and seconds > self.job.seconds
        if code is None and not is_hung and time.monotonic() < deadline:
            return None
        if code is None:
            self._process.send_signal(signal.SIGABRT)  # Python then prints where each thread is.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.3)
        self.kill()
        out, err = ((self._folder / n).read_text("utf-8", "replace") for n in ("stdout", "stderr"))
        status: Status
        if is_hung:
            status, summary = "timeout", f"no end after {self.job.seconds:g} s"
        elif code is None:
            status, summary = "not run", f"stopped after {seconds:.0f} s, as the budget was spent"
        elif code < 0:
            status, summary = "crashed", f"killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            status, summary = self.job.read(Ended(code, out, err, self._folder))
        if self.job.optional and status != "pass" and (is_hung or code is not None):
            status = "unavailable"
        out, err = out[-KEPT_CHARACTERS:], err[-KEPT_CHARACTERS:]
        return Result(self.job.name, status, summary, round(seconds, 1), out, err)

    def kill(self) -> None:
        """With the compilers that it has started. One that is stuck in a driver is not awaited."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)


def run_jobs(
    jobs: Iterable[Job],
    scratch: Path,
    environment: Mapping[str, str],
    note: Callable[[Result], None],
    deadline: float = math.inf,
    at_once: int = 1,
) -> None:
    """`note` gets one result for each job. `deadline` is a time of `time.monotonic`."""
    waiting, running = deque(jobs), list[_Process]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                if refusal := _refusal(job := waiting.popleft(), deadline):
                    note(refusal)
                else:
                    running.append(_Process(job, scratch, environment))
            time.sleep(0.05)
            for process in list(running):
                if result := process.result(deadline):
                    running.remove(process)
                    note(result)
    finally:
        for process in running:
            process.kill()


def _refusal(job: Job, deadline: float) -> Result | None:
    if lacking := missing(job.needs):
        return Result(job.name, "not run", f"it needs {', '.join(lacking)}")
    if job.obstacle:
        return Result(job.name, "unavailable" if job.optional else "not run", job.obstacle)
    if time.monotonic() >= deadline:
        return Result(job.name, "not run", "the budget was spent")
    return None
