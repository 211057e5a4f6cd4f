"""Whether a process still writes to a trace folder. Even a killed one gives up its lock."""

from __future__ import annotations

import os
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

PREFIX = ".running-"


class InUse:
    """Marks a folder as in use until `release`. Make it while holding the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._path, self._pid = folder / f"{PREFIX}{uuid.uuid4().hex[:12]}", os.getpid()
        self._lock = FileLock(self._path, thread_local=False)
        self._lock.acquire()

    def release(self) -> None:
        # A forked child shares the lock, and must leave it to its parent.
        if self._pid == os.getpid():
            with suppress(OSError):
                self._lock.release()
                self._path.unlink()


def is_in_use(folder: Path) -> bool:
    """Ask while holding the folder's lock. It removes the marks of processes that have died."""
    for path in folder.glob(f"{PREFIX}*"):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            return True
        path.unlink(missing_ok=True)
    return False
