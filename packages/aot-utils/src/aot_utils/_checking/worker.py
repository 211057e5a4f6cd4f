"""The process that runs checks. It reads a JSON request a line, and writes an answer a line.

Before each compile it also sends that program's script, which is all that is left after a crash.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import gc
import hashlib
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._common.text import first_line
from .catalog import cases
from .loading import Handle, load
from .plan import Plan, Task
from .results import BackendLoadError

if TYPE_CHECKING:
    from .judging import Subject, Verdict


def main() -> None:
    faulthandler.enable()
    # The backend may print, or read.
    answers, requests = os.fdopen(os.dup(1), "w", buffering=1), os.fdopen(os.dup(0))
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    waiting: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        for line in requests:
            waiting.put(json.loads(line))
        os._exit(0)  # The checker is gone; this also ends a case that hangs.

    threading.Thread(target=listen, daemon=True).start()
    _serve(waiting.get, lambda **answer: print(json.dumps(answer), file=answers))


def _serve(receive: Callable[[], Any], send: Callable[..., None]) -> None:
    setup = receive()
    sys.path[:] = setup["path"]
    plan, handle = Plan(**setup["plan"]), Handle(**setup["handle"])
    try:
        _check_device(plan.device)
        backend = load(handle)
        sources = _sources()
        tasks = {task.name: task for task in _tasks(plan)}
    except BackendLoadError as error:
        return send(error=str(error))
    from .judging import CONTROL, Subject

    gc.freeze()  # Or each collection would go through all of torch.
    send(sources=sources, tasks=list(map(dataclasses.asdict, tasks.values())))
    while True:
        request = receive()
        subject = Subject(
            CONTROL if request["control"] else backend,
            handle.loading,
            lambda script: send(running=script),
        )
        verdict = _judge(tasks.get(request["name"], request["name"]), plan, subject)
        send(**dataclasses.asdict(verdict))


def _tasks(plan: Plan) -> list[Task]:
    found: list[Task] = []
    if plan.ops:
        from .operators import checking as operators

        try:
            found += operators.tasks(plan)
        except ModuleNotFoundError as error:
            raise BackendLoadError(
                f"torch's OpInfo database needs {error.name}: install aot-utils with its extra, "
                "as in pip install './packages/aot-utils[ops]'"
            ) from error
    if plan.models:
        from .models import checking as models

        found += models.tasks()
    return found


def _judge(task: Task | str, plan: Plan, subject: Subject) -> Verdict:
    from .judging import judge_case
    from .models.checking import judge_model
    from .operators.checking import judge_operator

    if isinstance(task, Task):
        return (judge_operator if task.operator else judge_model)(task, plan, subject)
    [case] = [case for case in cases() if case.name == task]
    return judge_case(case, plan.device, subject)


def _sources() -> str:
    """A hash that changes with any file that has been imported: the backend's, or torch's."""
    files = {getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]}
    digest = hashlib.sha256()
    for file in sorted(file for file in files if isinstance(file, str)):
        with suppress(OSError):
            digest.update(f"{file!a} {os.stat(file).st_mtime_ns}".encode())  # noqa: PTH116
    return digest.hexdigest()[:16]


def _check_device(device: str) -> None:
    import torch

    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:
        cause = first_line(str(error))[:200]
        raise BackendLoadError(f"the device {device!r} cannot be used: {cause}") from error


if __name__ == "__main__":
    main()
