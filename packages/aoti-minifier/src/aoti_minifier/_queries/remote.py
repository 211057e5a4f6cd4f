"""Jobs on an executor's workers, each of which keeps a fork server for each run that uses it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from .._case.job import Job, Reply
from .._common.files import write_atomic
from .._errors import InputError
from .fork_client import ForkClient

CONNECT_SECONDS = 10

# The fork clients of this process, by the process's id and the store of their run.
_sessions: dict[tuple[int, str], ForkClient] = {}
_sessions_lock = threading.Lock()


class MissingFiles(Struct, frozen=True):
    """The reply of a worker that cannot see the store: send the job again with these files."""

    names: list[str]


def run_on_worker(job: Job) -> Reply | MissingFiles:
    with _sessions_lock:
        for pid, store in list(_sessions):
            if pid == os.getpid() and not _sessions[pid, store].alive:
                release(store)
        if (os.getpid(), job.store) not in _sessions:
            register(job.store, ForkClient(job.case.setup, job.forks, remote_store=job.store))
        client = _sessions[os.getpid(), job.store]
    if not sees(job.store):
        uploads = client.scratch / "uploads"
        uploads.mkdir(exist_ok=True)
        for name, content in job.uploads.items():
            write_atomic(uploads / name, content)
        if missing := [name for name in job.case.files() if not (uploads / name).exists()]:
            return MissingFiles(missing)
        job = replace(job, store=str(uploads), uploads={})
    return client.run(job)


def sees(store: str) -> bool:
    return Path(store).is_dir()


def register(store: str, client: ForkClient) -> None:
    """Make `client` run the jobs of this store that an executor hands to this process."""
    _sessions[os.getpid(), store] = client


def release(store: str) -> None:
    if client := _sessions.pop((os.getpid(), store), None):
        client.close()


def release_idle() -> None:
    """End the servers on this worker that have no job. A later job starts its own again."""
    with _sessions_lock:
        for (pid, store), client in list(_sessions.items()):
            if pid == os.getpid() and client.is_remote and client.idle:
                release(store)


@contextmanager
def dask_cluster(address: str) -> Iterator[tuple[Executor, int]]:
    """An executor on the cluster, and how many queries it can run at once."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler at {address}: {error}") from error
    with client:
        if not (threads := sum(client.nthreads().values())):
            raise InputError(f"the scheduler at {address} has no workers")
        try:
            # Without pure=False, Dask would answer a repeated query from its cache.
            yield client.get_executor(pure=False), threads
        finally:
            with suppress(Exception):  # an idle server ends by itself
                client.run(release_idle, on_error="ignore")
