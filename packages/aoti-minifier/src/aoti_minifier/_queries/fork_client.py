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
from .._case.environment import environment_fault, no_room
from .._case.job import EVENTS_FILE, JOB_FILE, LOG_FILE, Job, Reply
from .._case.script import DATA, HARNESS, harness_source
from .._common.files import write_atomic
from .._common.text import signal_name
from .._errors import MachineError, MinifierError
from . import fork_server, protocol
from .protocol import Exited, NotStarted, Request, Response, Restart, Start, Started

POLL_SECONDS = 0.2
LOG_BYTES = 200_000
LAST_WORDS = 3  # how many lines at the end of a dead process's log may name a fault of the machine
# Ends that no compiler brings about, by a child's exit status.
OUTSIDE_CAUSES = {
    -signal.SIGKILL: "a child process was killed, probably for lack of memory or by ulimit -t; if "
    "the use of memory is the failure that you look for, set --memory below what is free",
    -signal.SIGTERM: "a child process was ended from outside, by SIGTERM",
    -signal.SIGXCPU: "a child process reached the limit on CPU time (ulimit -t)",
    -signal.SIGXFSZ: "a child process reached the limit on the size of a file (ulimit -f)",
    os.EX_IOERR: "a child process cannot write its files; the disk may be full, or too many "
    "files open",
}
# As `python FILE`, less the seconds that collecting garbage and tearing torch down would take.
# The present harness comes first on the path, since that of an older folder judges less well.
_RUN_SCRIPT = """\
import gc, os, runpy, sys
gc.set_threshold(500_000)
_, harness, *sys.argv = sys.argv
sys.path[:0] = harness, os.path.dirname(sys.argv[0])
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end:
    sys.stdout.flush()
    os._exit(end.code or 0)
"""


class ForkClient:
    """One fork server and its scratch folder. Several threads may run jobs at once."""

    def __init__(
        self, setup: Setup, forks: bool, parent: Path | None = None, remote_store: str = ""
    ) -> None:
        """On an executor's worker, `remote_store` is the store of the run that sends the jobs."""
        self.scratch = Path(tempfile.mkdtemp(prefix="aoti-minifier-", dir=parent)).resolve()
        self.is_remote = bool(remote_store)
        environment = {
            **setup.environment,
            **os.environ,
            # A pool of compile workers in each child would cost more than it saves.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "LANGUAGE": "C",  # g++'s messages are read, so they must not be translated
        }
        if forks:
            # The server hides any accelerator from torch. This hides a GPU from Triton too.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        # Torch's own minifier and tracing would write into the working directory.
        for name in ("DUMP_AOTI_MINIFIER", "TORCHDYNAMO_REPRO_AFTER", "TORCH_COMPILE_DEBUG"):
            environment.pop(name, None)
        try:
            self._log = (self.scratch / LOG_FILE).open("w+", errors="replace")
            self._process = subprocess.Popen(
                fork_server.command("_queries.fork_server", str(self.scratch), remote_store),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the client, which then ends the server
            )
        except OSError:
            shutil.rmtree(self.scratch, ignore_errors=True)
            raise
        self._lock = threading.Lock()
        self._inboxes: dict[str, queue.SimpleQueue[Response]] = {}
        self._running: set[int] = set()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._reader.is_alive()

    @property
    def idle(self) -> bool:
        return not self._inboxes

    def _read(self) -> None:
        assert self._process.stdout is not None
        for response in map(protocol.decode_response, self._process.stdout):
            if inbox := self._inboxes.get(response.folder):
                inbox.put(response)
        # Now, and not in `close`: by then the number of the group may be another process's.
        fork_server.kill_group(self._process.pid)
        self._process.wait()

    def run(self, job: Job) -> Reply:
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self.scratch))
        self._inboxes[str(folder)] = queue.SimpleQueue()
        try:
            (folder / DATA).symlink_to(job.store)
            (folder / JOB_FILE).write_bytes(msgspec.json.encode(job))
            command = []
            if job.task == "script":
                if not job.follows_run:
                    self._ask(folder, Restart(str(folder)))
                write_atomic(folder / "harness" / f"{HARNESS}.py", harness_source())
                arguments = str(folder / "harness"), job.path
                command = [sys.executable, "-B", "-P", "-c", _RUN_SCRIPT, *arguments]
            elif not job.forks:
                command = fork_server.command("_worker.tasks", str(folder))
            response = self._ask(folder, Start(str(folder), command))
            if isinstance(response, NotStarted):
                return Reply(
                    bad_input=response.bad_input,
                    machine_fault=response.machine_fault,
                    error=response.error,
                )
            assert isinstance(response, Started)
            return self._supervise(job, folder, response.pid)
        finally:
            del self._inboxes[str(folder)]
            shutil.rmtree(folder, ignore_errors=True)

    def _ask(self, folder: Path, request: Request) -> Response:
        assert self._process.stdin is not None
        with self._lock, suppress(BrokenPipeError):
            self._process.stdin.write(protocol.encode(request).encode())
            self._process.stdin.flush()
        while (response := self._receive(folder)) is None:
            pass
        return response

    def _receive(self, folder: Path) -> Response | None:
        alive = self.alive
        with suppress(queue.Empty):
            return self._inboxes[str(folder)].get(timeout=POLL_SECONDS)
        if not alive:
            self._log.seek(0)
            log = self._log.read()[-2000:]
            if fault := _outside_cause(self._process.returncode, log, self.scratch.parent):
                raise MachineError(fault)
            raise MinifierError(f"the fork server ended early: {log}")
        return None

    def _supervise(self, job: Job, folder: Path, pid: int) -> Reply:
        self._running.add(pid)
        stage, since, death, timed_out = "", time.monotonic(), "", False
        try:
            while (ended := self._receive(folder)) is None:
                if death:
                    continue
                if (now := _events(folder).stage) != stage:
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
        assert isinstance(ended, Exited)
        reply = replace(_events(folder), log=_log(folder))
        if reply.finished:
            return reply
        if timed_out:
            return replace(reply, stage=stage, death=death, timed_out=True)
        if death:
            return replace(reply, death=death, over_memory=True)
        fault = reply.machine_fault or _outside_cause(ended.status, reply.log, folder, reply.stage)
        return replace(reply, death=_cause(ended.status), machine_fault=fault)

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


def _events(folder: Path) -> Reply:
    """What the child has reported so far."""
    events: dict[str, Any] = {}
    with suppress(FileNotFoundError):
        for line in (folder / EVENTS_FILE).read_bytes().split(b"\n")[:-1]:
            events |= json.loads(line)
    return msgspec.convert(events | {"finished": "result" in events}, Reply)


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


def _outside_cause(status: int, log: str, folder: Path, stage: str = "") -> str:
    """One line if a process that ended without a result did so through a fault of the machine."""
    # After an abort, Python's fault handler prints every thread's stack below the message.
    lines = log.partition("Fatal Python error: Aborted")[0].strip().splitlines()
    named = environment_fault("\n".join(lines[-LAST_WORDS:]), memory=stage != "run")
    return named or no_room(folder) or OUTSIDE_CAUSES.get(status, "")


def _cause(status: int) -> str:
    return f"exit with code {status}" if status >= 0 else signal_name(-status)
