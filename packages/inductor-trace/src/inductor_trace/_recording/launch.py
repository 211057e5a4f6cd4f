"""What makes several processes one launch, and how a child process learns that it is traced."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import uuid
from collections import Counter
from pathlib import Path

from .._format.folder import Manifest, Options, claim

VARIABLE = "INDUCTOR_TRACE_FOLDER"
_BOOT = str(Path(__file__).parents[1] / "_boot")

# How often this process has started a trace in each folder: peers share their n-th trace.
_starts: Counter[Path] = Counter()


def start_trace(folder: Path, command: list[str], options: Options, force: bool) -> None:
    """Make `folder` a new trace, or join the one that a peer of this launch has made."""
    launch = hashlib.sha256(f"{_launch_name()} {_starts[folder]}".encode()).hexdigest()[:16]
    claim(folder, Manifest(launch=launch, command=tuple(command), options=options), force)
    _starts[folder] += 1


def _launch_name() -> str:
    env = os.environ
    # A run id can be one that the user gives every time, so it only counts across machines.
    if "TORCHELASTIC_RUN_ID" in env and env.get("GROUP_WORLD_SIZE", "1") != "1":
        return f"{env['TORCHELASTIC_RUN_ID']} {env.get('MASTER_ADDR')} {env.get('MASTER_PORT')}"
    if env.get("TORCHELASTIC_ERROR_FILE"):
        # Of the form <folder of this launch>/attempt_<n>/<local rank>/error.json.
        return str(Path(env["TORCHELASTIC_ERROR_FILE"]).parent.parent.parent)
    if "SLURM_STEP_ID" in env and env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return f"{env.get('SLURM_JOB_ID')} {env['SLURM_STEP_ID']}"
    if multiprocessing.parent_process() is not None:
        # Random for each main process, and inherited by its workers.
        return hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()
    return uuid.uuid4().hex


def child_variables(folder: Path) -> dict[str, str]:
    """The environment variables that make a Python process record into `folder`."""
    others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != _BOOT]
    return {VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join([_BOOT, *others])}


def number_in_environment(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def inherited_folder() -> Path | None:
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None
