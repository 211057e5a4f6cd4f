"""The fork server: pays once for importing and warming up torch, then forks a child for each job.

It reads the requests of `protocol` from its input. When the input ends, however its client ended,
it kills its children and removes the scratch folder. It runs no user operator and never touches a
device, since neither OpenMP nor an accelerator survives a fork.
"""

from __future__ import annotations

import gc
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
from typing import NoReturn

from .._case.environment import environment_fault
from .._case.job import EVENTS_FILE, LOG_FILE
from .._errors import InputError, MachineError
from . import protocol
from .protocol import Exited, NotStarted, Restart, Restarting, Start, Started

IDLE_SECONDS = 60


def command(module: str, *arguments: str) -> list[str]:
    """How to start one of this package's modules, however the package was found."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({root!r}); from aoti_minifier.{module} import main; main()"
    return [sys.executable, "-P", "-c", code, *arguments]


def main() -> NoReturn:
    """Arguments: the scratch folder, and on an executor's worker the store of the remote run."""
    scratch, remote_store = Path(sys.argv[1]), sys.argv[2]
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    parent = os.getppid()
    watched = Path(remote_store) if remote_store and Path(remote_store).exists() else None
    children: dict[int, str] = {}
    pending, last_active = b"", time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while os.getppid() == parent and (watched is None or watched.exists()):
            if select.select([0], [], [], 0.01 if children else 0.1)[0]:
                if not (data := os.read(0, 1 << 16)):
                    break
                *lines, pending = (pending + data).split(b"\n")
                for request in map(protocol.decode_request, lines):
                    if isinstance(request, Restart):
                        responses.write(protocol.encode(Restarting(request.folder)))
                        if "torch" in sys.modules and not children:
                            os.dup2(responses.fileno(), 1)
                            os.execv(sys.executable, command("_queries.fork_server", *sys.argv[1:]))
                        continue
                    response = _serve(request, scratch, responses.fileno())
                    if isinstance(response, Started):
                        children[response.pid] = request.folder
                    responses.write(protocol.encode(response))
                    last_active = time.monotonic()
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in children:
                    kill_group(ended[0])
                    status = os.waitstatus_to_exitcode(ended[1])
                    responses.write(protocol.encode(Exited(children.pop(ended[0]), status)))
                    last_active = time.monotonic()
            if remote_store and not children and time.monotonic() - last_active > IDLE_SECONDS:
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


def _not_started(request: Start, error: Exception) -> NotStarted:
    fault = environment_fault(error)
    return NotStarted(request.folder, machine_fault=fault, error=traceback.format_exc())


def _serve(request: Start, scratch: Path, responses: int) -> Started | NotStarted:
    folder = Path(request.folder)
    if not request.command:
        # Python's collector costs a fifth of the import, and later unshares the children's pages.
        gc.disable()
        try:
            from .._worker import tasks, warm_up

            warm_up.prepare(tasks.read_job(folder), scratch)
        except MachineError as error:
            return NotStarted(request.folder, machine_fault=str(error))
        except InputError as error:
            return NotStarted(request.folder, bad_input=str(error))
        except Exception as error:
            return _not_started(request, error)
        finally:
            gc.freeze()
            gc.enable()
    try:
        pid = os.fork()
    except OSError as error:
        return _not_started(request, error)
    if pid:
        with suppress(OSError):  # whichever of the two comes first
            os.setpgid(pid, pid)
        return Started(request.folder, pid)
    try:
        os.close(responses)
        _become_child(folder)
        if request.command:
            os.execv(request.command[0], request.command)
        tasks.run(folder)
    except OSError:
        os._exit(os.EX_IOERR)  # the log may be what cannot be written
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
