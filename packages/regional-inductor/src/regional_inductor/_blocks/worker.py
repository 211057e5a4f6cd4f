"""The process that compiles in the background. It reads jobs, and writes a reply to each."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import sys
import threading
import time
import warnings
from collections.abc import Hashable
from typing import Any

from .._common.text import error_line
from .._guards.describe import NotPortableError
from .._portable import pickling
from .._portable.background import Reply
from .._torch import blanks
from .._warning import RegionalWarning
from .group import Group, Job


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the user's modules print when imported is no reply.
    os.nice(10)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(jobs,), daemon=True).start()
    # Through its group, Dynamo remembers which sizes have varied.
    groups: dict[Hashable, Group] = {}
    while True:
        sys.path[:], job = jobs.get()
        pickle.dump(_compile(job, groups), replies)
        replies.flush()


def _read(jobs: queue.SimpleQueue[Any]) -> None:
    """However the program ends, its end of the pipe closes."""
    try:
        with os.fdopen(os.dup(0), "rb") as pipe:
            while True:
                jobs.put(pickle.load(pipe))
    finally:
        os.killpg(0, signal.SIGTERM)


def _compile(data: bytes, groups: dict[Hashable, Group]) -> Reply:
    try:
        job: Job = pickling.loads(data)
        start = time.perf_counter()
        if job.group not in groups:
            groups[job.group] = Group(job.name, job.settings, job.indices, shared=True)
        with blanks.in_state(job.state), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RegionalWarning)
            template = groups[job.group].compile_only(job)
        ours = tuple(str(w.message) for w in caught if w.category is RegionalWarning)
        return Reply(template.to_data(), seconds=time.perf_counter() - start, warnings=ours)
    except NotPortableError as error:
        return Reply(None, str(error))
    except Exception as error:
        return Reply(None, error_line(getattr(error, "inner_exception", error)))
