"""The fork server: pays once for importing and warming up torch, then forks a child for each job.

It reads one JSON request a line and answers likewise. When its input ends, however its client
ended, it kills its children and removes the scratch folder. It runs no user operator and never
touches a device, since neither OpenMP nor CUDA survives a fork. A `shed` request makes it start
anew without torch, whose memory is of no use to a script in another interpreter.
"""

from __future__ import annotations

import gc
import json
import os
import resource
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from .._case.job import EVENTS_FILE, LOG_FILE
from .._errors import InputError

IDLE_SECONDS = 60


def command(module: str, *arguments: str) -> list[str]:
    """How to start one of this package's modules, however the package was found."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from aoti_minifier.{module} import main; main()"
    return [sys.executable, "-P", "-c", code, *arguments]


def main() -> NoReturn:
    """Arguments: the scratch folder, and for a guest on an executor's worker the client's store."""
    scratch, guest_of = Path(sys.argv[1]), sys.argv[2]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    parent, watched = os.getppid(), Path(guest_of) if guest_of and Path(guest_of).exists() else None
    children: dict[int, str] = {}
    pending, last_active = b"", time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while os.getppid() == parent and (watched is None or watched.exists()):
            if select.select([0], [], [], 0.01 if children else 0.1)[0]:
                if not (data := os.read(0, 1 << 16)):
                    break
                *lines, pending = (pending + data).split(b"\n")
                for request in map(json.loads, lines):
                    if "shed" in request:
                        print(json.dumps({"id": request["id"]}), file=answers)
                        if "torch" in sys.modules and not children:
                            os.dup2(answers.fileno(), 1)
                            os.execv(sys.executable, command("_queries.fork_server", *sys.argv[1:]))
                        continue
                    answer = _serve(request, scratch, answers.fileno())
                    if "pid" in answer:
                        children[answer["pid"]] = request["id"]
                    print(json.dumps({"id": request["id"], **answer}), file=answers)
                    last_active = time.monotonic()
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in children:
                    kill_group(ended[0])
                    status = os.waitstatus_to_exitcode(ended[1])
                    print(json.dumps({"id": children.pop(ended[0]), "exit": status}), file=answers)
                    last_active = time.monotonic()
            if guest_of and not children and time.monotonic() - last_active > IDLE_SECONDS:
                break
    except (KeyboardInterrupt, BrokenPipeError):
        pass
    except BaseException:
        traceback.print_exc()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for pid in children:
        kill_group(pid)
        os.waitpid(pid, 0)
    shutil.rmtree(scratch, ignore_errors=True)
    # The compiler that a warm-up started is in this group. Any other group is not ours to end.
    if os.getpgrp() == os.getpid():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGHUP)
    os._exit(0)


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _serve(request: dict[str, Any], scratch: Path, answers: int) -> dict[str, Any]:
    folder = Path(request["folder"])
    if "exec" not in request:
        # Python's collector costs a fifth of the import, and later unshares the children's pages.
        gc.disable()
        try:
            from .._worker import tasks

            tasks.prepare(folder, scratch)
        except Exception as error:
            if isinstance(error, InputError):
                return {"bad_input": str(error)}
            return {"error": traceback.format_exc()}
        finally:
            gc.freeze()
            gc.enable()
    pid = os.fork()
    if pid:
        with suppress(OSError):  # whichever of the two comes first
            os.setpgid(pid, pid)
        return {"pid": pid}
    try:
        os.close(answers)
        _become_child(folder)
        if "exec" in request:
            os.execv(request["exec"][0], request["exec"])
        tasks.run(folder)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _become_child(folder: Path) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # if memory runs out all the same, this is the process to kill
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(folder / LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # A child that dies leaves its temporary files in the job's folder. Inductor keeps its
    # precompiled headers in the temporary folder too, and those must not be built again.
    private = folder / "tmp"
    private.mkdir()
    for cache in Path(tempfile.gettempdir()).glob("torchinductor_*"):
        (private / cache.name).symlink_to(cache)
    os.environ["TMPDIR"] = tempfile.tempdir = str(private)
    os.environ["AOTI_MINIFIER_EVENTS"] = str(folder / EVENTS_FILE)
