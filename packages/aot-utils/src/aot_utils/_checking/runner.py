"""Run cases in a child process, which is restarted after a crash or a hang."""

from __future__ import annotations

import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._common.text import signal_name
from .._common.torch_version import check_torch
from .catalog import Case
from .loading import Handle
from .results import BackendLoadError, Check

# Importing torch and a backend can be slow, whatever the limit for a case is.
_LOADING_SECONDS = 600.0


class _WorkerDiedError(Exception):
    pass


class Runner:
    def __init__(self, handle: Handle, device: str, timeout: float) -> None:
        check_torch("aot-utils")
        self._handle, self._device, self._timeout = handle, device, timeout
        self._worker: _Worker | None = None

    def run(self, case: Case) -> Check:
        is_fresh = self._worker is None
        worker = self._worker = self._worker or self._start()
        start = time.monotonic()
        try:
            found = worker.ask(case.name, self._timeout)
        except TimeoutError:
            self.close()
            found = {"result": "timeout", "detail": f"no result after {self._timeout:g} s"}
        except _WorkerDiedError as death:
            self.close()
            if not is_fresh:  # An earlier case may have corrupted the process.
                return self.run(case)
            found = {"result": "crashed", "detail": str(death)}
        key = found.pop("key", None)
        check = Check(case.name, case.behaviour, **found, seconds=time.monotonic() - start)
        if check.result == "pass":
            return check
        return dataclasses.replace(
            check,
            cause=case.cause if check.failed or check.result == "warning" else None,
            program=case.program(self._handle.loading, self._device, key),
        )

    def close(self) -> None:
        if self._worker:
            self._worker.end()
            self._worker = None

    def _start(self) -> _Worker:
        worker = _Worker()
        path = [entry or str(Path.cwd()) for entry in (*sys.path, "")]
        setup = {"handle": dataclasses.asdict(self._handle), "device": self._device, "path": path}
        try:
            if error := worker.ask(setup, _LOADING_SECONDS).get("error"):
                raise BackendLoadError(error)
        except BaseException as error:
            worker.end()
            if isinstance(error, _WorkerDiedError | TimeoutError):
                cause = str(error) or "it took too long"
                raise BackendLoadError(f"cannot load {self._handle.name}: {cause}") from None
            raise
        return worker


class _Worker:
    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        package = str(Path(__file__).parents[2])
        start = f"import sys; sys.path.append({package!r}); from {__package__}.worker import main"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"{start}; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            text=True,
            start_new_session=True,
        )
        self._answers: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, request: object, seconds: float) -> dict[str, Any]:
        assert self._process.stdin
        with suppress(OSError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            # The pipe cannot tell us, since the backend's compile pool may hold it open.
            is_dead = self._process.poll() is not None
            with suppress(queue.Empty):
                return dict(json.loads(self._answers.get(timeout=0.1)))
            if is_dead:
                raise _WorkerDiedError(self._exit_reason())
        raise TimeoutError

    def end(self) -> None:
        """Kill the process, and the compilers and pools that the backend has started."""
        with suppress(ProcessLookupError, PermissionError):
            if os.name == "posix":
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self._output):
            with suppress(OSError):
                file and file.close()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._answers.put(line)

    def _exit_reason(self) -> str:
        code = self._process.returncode
        if code >= 0:
            return f"the process exited with code {code}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 50_000))
        lines = self._output.read().decode(errors="replace").split("\n")
        stack = [n for n, line in enumerate(lines[:-1]) if line.startswith("Current thread")]
        place = f", in {lines[stack[-1] + 1].strip()}" if stack else ""
        return f"the process was killed by {signal_name(-code)}{place}"
