"""Runs jobs through a fork server, under limits on time and memory."""

from __future__ import annotations

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from .._case.case import Setup
from .._case.job import EVENTS_FILE, JOB_FILE, LOG_FILE, Job, Reply
from .._case.script import DATA
from .._common.files import write_atomic
from .._errors import MinifierError
from . import fork_server

POLL_SECONDS = 0.2
LOG_BYTES = 200_000
# As `python FILE`, less the seconds that collecting garbage and tearing torch down would take.
_RUN_SCRIPT = """\
import gc, os, runpy, sys
gc.set_threshold(500_000)
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end:
    sys.stdout.flush()
    os._exit(end.code or 0)
"""


class Client:
    """One fork server and its scratch folder. Several threads may run jobs at once."""

    def __init__(
        self, setup: Setup, forks: bool, parent: Path | None = None, guest_of: str = ""
    ) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="aoti-minifier-", dir=parent)).resolve()
        self.is_guest = bool(guest_of)
        environment = {
            **setup.environment,
            **os.environ,
            # A pool of compile workers in each child would cost more than it saves.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if forks:
            # Every compile starts CUDA if it can, to save its random state, and then forks fail.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        # Torch's own minifier and tracing would write into the working directory.
        for name in ("DUMP_AOTI_MINIFIER", "TORCHDYNAMO_REPRO_AFTER", "TORCH_COMPILE_DEBUG"):
            environment.pop(name, None)
        self._log = (self.scratch / LOG_FILE).open("w+", errors="replace")
        self._process = subprocess.Popen(
            fork_server.command("_queries.fork_server", str(self.scratch), guest_of),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the client, which then ends the server
        )
        self._lock = threading.Lock()
        self._inboxes: dict[str, queue.SimpleQueue[dict[str, Any]]] = {}
        self._running: set[int] = set()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._reader.is_alive()

    def _read(self) -> None:
        assert self._process.stdout is not None
        for answer in map(json.loads, self._process.stdout):
            if inbox := self._inboxes.get(answer["id"]):
                inbox.put(answer)
        # Now, and not in `close`: by then the number of the group may be another process's.
        fork_server.kill_group(self._process.pid)
        self._process.wait()

    def run(self, job: Job) -> Reply:
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self.scratch))
        self._inboxes[folder.name] = queue.SimpleQueue()
        try:
            (folder / DATA).symlink_to(job.store)
            (folder / JOB_FILE).write_bytes(msgspec.json.encode(job))
            request: dict[str, Any] = {"id": folder.name, "folder": str(folder)}
            if job.task == "script":
                self._ask(folder, {"id": folder.name, "shed": True})
                request["exec"] = [sys.executable, "-B", "-P", "-c", _RUN_SCRIPT, job.path]
            elif not job.forks:
                request["exec"] = fork_server.command("_worker.tasks", str(folder))
            started = self._ask(folder, request)
            if "pid" not in started:
                return Reply(started, "")
            return self._supervise(job, folder, started["pid"])
        finally:
            del self._inboxes[folder.name]
            shutil.rmtree(folder, ignore_errors=True)

    def _ask(self, folder: Path, request: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin is not None
        with self._lock, suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        while (answer := self._receive(folder)) is None:
            pass
        return answer

    def _receive(self, folder: Path) -> dict[str, Any] | None:
        alive = self.alive
        with suppress(queue.Empty):
            return self._inboxes[folder.name].get(timeout=POLL_SECONDS)
        if not alive:
            self._log.seek(0)
            raise MinifierError(f"the fork server ended early: {self._log.read()[-2000:]}")
        return None

    def _supervise(self, job: Job, folder: Path, pid: int) -> Reply:
        self._running.add(pid)
        stage, since, death, timed_out = "", time.monotonic(), "", False
        try:
            while (ended := self._receive(folder)) is None:
                if death:
                    continue
                if (now := _events(folder).get("stage", "")) != stage:
                    stage, since = now, time.monotonic()
                if time.monotonic() - since > (limit := job.limits.get(stage, job.limits[""])):
                    death, timed_out = f"no end after {limit:g} s", True
                elif _memory(pid) > job.memory:
                    death = f"over the memory limit of {job.memory / 2**30:.3g} GiB"
                if death:
                    fork_server.kill_group(pid)
        except BaseException:
            fork_server.kill_group(pid)
            raise
        finally:
            self._running.discard(pid)
        events = _events(folder)
        if "result" in events:
            return Reply(events, _log(folder))
        if timed_out:
            events["stage"] = stage
        return Reply(events, _log(folder), death or _cause(ended["exit"]), timed_out)

    def interrupt(self) -> None:
        """Kill the jobs that are running."""
        for pid in list(self._running):
            fork_server.kill_group(pid)

    def close(self) -> None:
        self._process.terminate()
        self._reader.join(10)
        self._process.kill()
        self._reader.join(10)
        self.interrupt()
        for stream in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                stream.close()  # type: ignore[union-attr]
        shutil.rmtree(self.scratch, ignore_errors=True)

    def __del__(self) -> None:
        if hasattr(self, "_log"):
            self._log.close()


def _events(folder: Path) -> dict[str, Any]:
    events: dict[str, Any] = {}
    with suppress(FileNotFoundError):
        for line in (folder / EVENTS_FILE).read_bytes().split(b"\n")[:-1]:
            events |= json.loads(line)
    return events


def _log(folder: Path) -> str:
    with suppress(FileNotFoundError), (folder / LOG_FILE).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_BYTES))
        return log.read().decode(errors="replace")
    return ""


def _memory(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        child = psutil.Process(pid)
        for process in [child, *child.children(recursive=True)]:
            total += process.memory_info().rss
    return total


def _cause(status: int) -> str:
    if status >= 0:
        return f"exit with code {status}"
    with suppress(ValueError):
        return signal.Signals(-status).name
    return f"signal {-status}"


# The clients of this process by session, for jobs that arrive through an executor.
_sessions: dict[tuple[int, str], Client] = {}
_sessions_lock = threading.Lock()


def register(store: str, client: Client) -> None:
    _sessions[os.getpid(), store] = client


def release(store: str) -> None:
    if client := _sessions.pop((os.getpid(), store), None):
        client.close()


def release_idle() -> None:
    """End the servers on this worker that have no job. A later job starts its own again."""
    with _sessions_lock:
        for (pid, store), client in list(_sessions.items()):
            if pid == os.getpid() and client.is_guest and not client._inboxes:
                release(store)


def run_as_guest(job: Job) -> Reply | list[str]:
    """Run a job on an executor's worker, or name the files that must be sent along first."""
    with _sessions_lock:
        for pid, store in list(_sessions):
            if pid == os.getpid() and not _sessions[pid, store].alive:
                release(store)
        if (os.getpid(), job.store) not in _sessions:
            register(job.store, Client(job.case.setup, job.forks, guest_of=job.store))
        client = _sessions[os.getpid(), job.store]
    if not sees(job.store):
        uploads = client.scratch / "uploads"
        uploads.mkdir(exist_ok=True)
        for name, content in job.uploads.items():
            write_atomic(uploads / name, content)
        if missing := [name for name in job.case.files() if not (uploads / name).exists()]:
            return missing
        job = replace(job, store=str(uploads), uploads={})
    return client.run(job)


def sees(store: str) -> bool:
    return Path(store).is_dir()
