"""Run checks in child processes, which are restarted after a crash or a hang."""

from __future__ import annotations

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .._common.text import signal_name
from .._common.torch_version import check_torch
from .catalog import Case, cases, select
from .loading import Handle
from .plan import Plan, Task, matching
from .results import BackendLoadError, Check

# Importing torch and a backend can be slow, whatever the limit for a case is.
_LOADING_SECONDS = 600.0


class _WorkerDiedError(Exception):
    pass


class Runner:
    def __init__(self, handle: Handle, plan: Plan, timeout: float, jobs: int = 1) -> None:
        if jobs < 1:
            raise ValueError(f"jobs must be at least 1, not {jobs}")
        if not timeout > 0:
            raise ValueError(f"the timeout must be over 0 seconds, not {timeout}")
        self._handle, self._plan, self._timeout, self._jobs = handle, plan, timeout, jobs
        self._worker: _Worker | None = None
        self._is_closed = False

    def everything(self) -> Sequence[Case | Task]:
        """All that `k` could select."""
        return self._started().tasks if self._plan.ops or self._plan.models else cases()

    def selected(self) -> Sequence[Case | Task]:
        if self._plan.ops or self._plan.models:
            return matching(self._started().tasks, self._plan.k)
        return select(self._plan.k)

    def sources(self) -> str:
        """A hash that changes with the backend's code, and with torch's."""
        return self._started().sources

    def run(self, task: Case | Task) -> Check:
        self._started()
        start = time.monotonic()
        found = self._ask(task.name, control=False)
        found.pop("key", None)
        found["seconds"] = time.monotonic() - start
        if found["result"] in ("crashed", "timeout"):
            found["torch_fault"] = self._ask(task.name, control=True)["result"] == found["result"]
            found["cause"] = task.cause if isinstance(task, Case) else None
        if isinstance(task, Task):
            found |= {"operator": task.operator, "dtype": task.dtype}
        return Check(task.name, task.behaviour, **found)

    def run_all(self, tasks: Sequence[Case | Task]) -> Generator[Check, None, None]:
        """In the order in which they end, in this runner's process and `jobs - 1` others."""
        others = [Runner(self._handle, self._plan, self._timeout) for _ in range(self._jobs - 1)]
        idle: queue.LifoQueue[Runner] = queue.LifoQueue()
        for runner in (*others, self):
            idle.put(runner)

        def run(task: Case | Task) -> Check:
            runner = idle.get()
            try:
                return runner.run(task)
            finally:
                idle.put(runner)

        pool = futures.ThreadPoolExecutor(self._jobs)
        try:
            for future in futures.as_completed([pool.submit(run, task) for task in tasks]):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for runner in (*others, self):
                runner.close()

    def close(self) -> None:
        """Another thread may call this, to end a check that is running."""
        self._is_closed = True
        self._end_worker()

    def _ask(self, name: str, *, control: bool) -> dict[str, Any]:
        worker = self._started()
        is_fresh = worker.running is None
        try:
            return worker.ask({"name": name, "control": control}, self._timeout)
        except TimeoutError:
            found = {"result": "timeout", "detail": f"no result after {self._timeout:g} s"}
        except _WorkerDiedError as death:
            found = {"result": "crashed", "detail": str(death)}
        self._end_worker()
        if found["result"] == "crashed" and not is_fresh:
            return self._ask(name, control=control)  # An earlier check may have corrupted it.
        return {**found, "program": worker.running or None}

    def _end_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.end()

    def _started(self) -> _Worker:
        if self._is_closed:
            raise futures.CancelledError
        if self._worker:
            return self._worker
        check_torch("aot-utils")
        worker = self._worker = _Worker()
        path = [entry or str(Path.cwd()) for entry in (*sys.path, "")]
        setup = {"handle": asdict(self._handle), "plan": asdict(self._plan), "path": path}
        try:
            answer = worker.ask(setup, _LOADING_SECONDS)
            if "error" in answer:
                raise BackendLoadError(answer["error"])
        except BaseException as error:
            self._end_worker()
            if isinstance(error, _WorkerDiedError | TimeoutError):
                cause = str(error) or "it took too long"
                raise BackendLoadError(f"cannot load {self._handle.name}: {cause}") from None
            raise
        worker.sources, worker.tasks = answer["sources"], [Task(**t) for t in answer["tasks"]]
        worker.running = None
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
            # Threads that spin while they wait would take the cores of the other jobs.
            env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},
            start_new_session=True,
        )
        self.sources = ""
        self.tasks: list[Task] = []
        # The script of the latest compile. None until the first check.
        self.running: str | None = None
        self._answers: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, request: object, seconds: float) -> dict[str, Any]:
        """`seconds` are for each compile."""
        assert self._process.stdin
        self.running = ""
        with suppress(OSError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            # The pipe cannot tell us, since the backend's compile pool may hold it open.
            is_dead = self._process.poll() is not None
            with suppress(queue.Empty):
                answer: dict[str, Any] = json.loads(self._answers.get(timeout=0.1))
                if "running" not in answer:
                    return answer
                self.running, deadline = answer["running"], time.monotonic() + seconds
                continue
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
