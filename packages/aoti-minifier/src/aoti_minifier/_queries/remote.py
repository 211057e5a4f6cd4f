"""A Dask cluster as an executor."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress

from .._errors import InputError
from . import fork_client

CONNECT_SECONDS = 10


@contextmanager
def cluster(address: str) -> Iterator[tuple[Executor, int]]:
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
                client.run(fork_client.release_idle, on_error="ignore")
