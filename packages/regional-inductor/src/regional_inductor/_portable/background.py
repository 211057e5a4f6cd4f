"""Hands compiles to one other process, in turn, and ends it with this one."""

from __future__ import annotations

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from .._common.text import signal_name

_WORKER = __package__.rpartition(".")[0] + "._blocks.worker"


@dataclass(frozen=True)
class Reply:
    """A variant as `Template.to_data` gives it, or why there is none."""

    variant: dict[str, Any] | None
    failure: str = ""
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()


class _Compiler:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[bytes, Future[Reply]]] = queue.SimpleQueue()
        self._owner, self._is_closed = os.getpid(), False
        self._lock = threading.Lock()
        self._process: Any = None
        self._log: IO[bytes]
        # Unlike an executor's, this thread does not make the program's exit wait for a compile.
        threading.Thread(target=self._serve, name="regional-inductor", daemon=True).start()
        atexit.register(self._close)

    def start(self) -> None:
        with self._lock:
            if self._is_closed or (self._process and self._process.poll() is None):
                return
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            command = (
                f"import sys; sys.path[:] = {_search_path()!r}; import {_WORKER} as w; w.main()"
            )
            self._process = subprocess.Popen(
                [sys.executable, "-c", command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the program, which may continue after it.
            )

    def submit(self, job: bytes) -> Future[Reply]:
        future: Future[Reply] = Future()
        self._jobs.put((job, future))
        return future

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            if future.set_running_or_notify_cancel():
                future.set_result(self._ask(job))

    def _ask(self, job: bytes) -> Reply:
        try:
            self.start()
        except OSError as error:
            return Reply(None, f"the compiling process could not start ({error})")
        try:
            pickle.dump((_search_path(), job), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)  # type: ignore[no-any-return]
        except (OSError, EOFError, pickle.UnpicklingError):
            code = self._stop()
        if code < 0:
            return Reply(None, f"the compiling process was ended by {signal_name(-code)}")
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return Reply(None, f"the compiling process ended with exit code {code} ({last})")

    def _stop(self) -> int:
        # Unlike SIGKILL, this lets a C++ compiler remove a half-written file from Inductor's cache.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        return self._process.wait()  # type: ignore[no-any-return]

    def _close(self) -> None:
        if os.getpid() == self._owner:
            with self._lock:
                self._is_closed = True
                if self._process and self._process.poll() is None:
                    self._stop()


def _search_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]  # noqa: PTH100


# By process, since a fork has neither the thread nor the child.
_compilers: dict[int, _Compiler] = {}


def compiler() -> _Compiler:
    if os.getpid() not in _compilers:
        _compilers[os.getpid()] = _Compiler()
    return _compilers[os.getpid()]
