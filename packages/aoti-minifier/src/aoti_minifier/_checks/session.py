"""One process's log of checks, faults and gaps, and the cases that it saves."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from .._case.watching import CALLS_AFTER_FAULT, SAVE_FIRST, Checked, Fault, Log, Place, Spot, Watch
from .._common.files import write_atomic
from .._common.text import error_line
from .._output.folder import next_step, save_numbered

# Each way to save a case: the kind that names its folder, and what writes it there.
Savers = Sequence[tuple[str, Callable[[Path], None]]]


class Session:
    def __init__(self, options: Watch, run: Path | None = None) -> None:
        """Without the folder of a `run`, the log stays in memory."""
        self.options, self.run, self.log = options, run, Log()
        self.after_backward: list[Callable[[], None]] = []
        self._local = threading.local()
        self._busy_file: int | None = None
        self._most_calls = options.max_calls
        if run:
            os.register_at_fork(after_in_child=self._after_fork)

    @property
    def paused(self) -> bool:
        """Whether this thread is in a check, whose own compiles are not watched."""
        return getattr(self._local, "paused", False)

    @contextmanager
    def pausing(self) -> Iterator[None]:
        before, self._local.paused = self.paused, True
        try:
            yield
        finally:
            self._local.paused = before

    def _after_fork(self) -> None:
        """The parent reports what it had done so far."""
        self._busy_file, self.log.faults, self.log.gaps = None, [], []
        for graph in self.log.graphs:
            graph.checked = graph.calls = 0

    def file(self, suffix: str) -> Path:
        assert self.run is not None
        return self.run / f"{os.getpid()}.{suffix}"

    def flush(self) -> None:
        if self.run and self.run.is_dir():
            with suppress(OSError):
                write_atomic(self.file("log"), msgspec.json.encode(self.log))

    def close(self) -> None:
        if self.log != Log():
            self.flush()

    def add(self, place: Place, compiler: str) -> tuple[Checked, int]:
        """The entry of a new graph or package, and its number among those of its place."""
        number = sum(graph.place == place for graph in self.log.graphs)
        self.log.graphs.append(entry := Checked(place, compiler))
        return entry, number

    def gap(self, what: object, reason: str | Exception) -> None:
        text = f"{what}: {reason if isinstance(reason, str) else error_line(reason)}"
        if text not in self.log.gaps:
            self.log.gaps.append(text)
            self.flush()

    def report(self, fault: Fault, savers: Savers = ()) -> None:
        """Each function's first fault of a kind is saved. The rest most likely repeat it."""
        known = ((other.spot.place, other.kind) for other in self.log.faults)
        if (fault.spot.place, fault.kind) in known:
            return
        cases, unsaved = self._save(savers)
        self.log.faults.append(replace(fault, cases=list(map(str, cases)), unsaved=unsaved))
        self._most_calls = min(self._most_calls, fault.spot.call + CALLS_AFTER_FAULT)
        self.flush()
        self._print(f"{fault.kind} failure in {fault.spot.place}: {fault.message}")
        if cases:
            step = next_step(cases[0], self.options.level)
            self._print(f"saved the failing case; continue with: {step}")
        elif unsaved:
            self._print(f"cannot save the case: {unsaved}")

    def _save(self, savers: Savers) -> tuple[list[Path], str]:
        cases, reason = [], ""
        for kind, save in savers if self.options.cases else ():
            try:
                with self.pausing(), warnings.catch_warnings(action="ignore"):
                    cases.append(save_numbered(Path(self.options.cases), kind, save))
            except Exception as error:
                reason = reason or error_line(error)
            if cases and not self.options.diagnosing:
                break
        return cases, "" if cases else reason

    @contextmanager
    def before_crash(
        self, fault: Callable[[], Fault], spot: Spot, savers: Savers
    ) -> Iterator[None]:
        """Save the case first, where that is asked for, and remove it if the process lives on."""
        if spot in self.options.save_before:
            self.report(fault(), savers)
            self.wait_to_be_stopped()
        first = self.options.level == SAVE_FIRST and spot.call <= 1
        cases = self._save(savers)[0] if first else []
        for case in cases:
            self._print(f"if this crashes, continue with: {next_step(case, SAVE_FIRST)}")
        try:
            yield
        finally:
            for case in cases:
                shutil.rmtree(case, ignore_errors=True)

    def mark(self, spot: Spot | None) -> None:
        """Leave a mark that tells where the process was, should it die."""
        if self.options.diagnosing and self.run:
            if self._busy_file is None:
                self._busy_file = os.open(self.file("busy"), os.O_WRONLY | os.O_CREAT)
            os.ftruncate(self._busy_file, 0)
            if spot:
                os.pwrite(self._busy_file, msgspec.json.encode(spot), 0)

    @contextmanager
    def in_compiled_code(self, spot: Spot) -> Iterator[None]:
        self.mark(spot)
        try:
            yield
        finally:
            self.mark(None)

    def count_call(self, calls: int) -> None:
        """Call this before a graph that has been called `calls` times is called again."""
        if 0 < self._most_calls <= calls:
            self.wait_to_be_stopped()

    def wait_to_be_stopped(self) -> None:
        """An exit or an exception would run the program's handlers, which may save its state."""
        self.flush()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        self.file("enough").touch()
        while self.run and self.run.is_dir() and psutil.pid_exists(self.options.parent):
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    def _print(self, line: str) -> None:
        if self.run and not self.options.diagnosing:
            print(f"aoti-minifier: {line}", file=sys.stderr, flush=True)
