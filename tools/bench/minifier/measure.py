"""Each command gets the same start."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from .. import _child


def start_from(cache: Path, folder: Path) -> dict[str, str]:
    """The variables for one thread, and for a copy of `cache` that is made in `folder`."""
    # Inductor replaces files and never writes into them, so links are as good as copies.
    shutil.copytree(cache, folder / "cache", copy_function=os.link)
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }


def measure(
    command: Sequence[object], folder: Path, cache: Path, *, memory: bool = False, **variables: str
) -> dict[str, float]:
    """Run `command` in a new `folder`, on one thread, with its own copy of a warm `cache`."""
    shutil.rmtree(folder, ignore_errors=True)
    environment = start_from(cache, folder) | variables
    usage = _child.measure(*command, env=environment, cwd=folder, check=False, summed=memory)
    (folder / "log.txt").write_text(usage.output + usage.errors)
    costs = {"exit": usage.exit_code, "cpu_s": usage.cpu_seconds, "wall_s": usage.seconds}
    return costs | {"peak_mb": usage.peak_mb} if memory else costs
