"""What a command costs, with all its children."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil


def python_memory(root: psutil.Process) -> int:
    """Bytes held by the Python processes of a tree. A page that several share counts once."""
    total = 0
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                if "python" in Path(process.exe()).name:
                    total += process.memory_full_info().pss
    return total


def measure(
    command: Sequence[object], folder: Path, cache: Path, *, memory: bool = False
) -> dict[str, float]:
    """Run `command` in a new `folder`, on one thread, with its own copy of a warm `cache`."""
    shutil.rmtree(folder, ignore_errors=True)
    # Inductor replaces files and never writes into them, so links are as good as copies.
    shutil.copytree(cache, folder / "cache", copy_function=os.link)
    environment = os.environ | {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    start, peak = time.monotonic(), 0
    with (folder / "log.txt").open("w") as log:
        process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        while not (ended := os.wait4(process.pid, os.WNOHANG if memory else 0))[0]:
            peak = max(peak, python_memory(process))
            time.sleep(0.25)
    _, status, usage = ended
    return {
        "exit": os.waitstatus_to_exitcode(status),
        "cpu_s": usage.ru_utime + usage.ru_stime,
        "wall_s": time.monotonic() - start,
        "peak_mb": peak / 1e6,
    }
