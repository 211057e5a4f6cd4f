"""What makes several processes one launch, and how a child process learns that it is traced."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import platform
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._common.programs import python_path_with
from .._format.folder import Manifest, Options, claim, is_running

VARIABLE = "INDUCTOR_TRACE_FOLDER"
_BOOT = str(Path(__file__).parents[1] / "_boot")
_PEER_SECONDS = 60.0

# How often this process has started a trace in each folder: peers share their n-th trace.
_starts: Counter[Path] = Counter()


@contextmanager
def started_trace(
    folder: Path, command: list[str], options: Options, force: bool
) -> Iterator[None]:
    """Make `folder` a new trace, or join the one that a peer of this launch has made.

    The trace is incomplete until the block has called `record_exit`.
    """
    name, number = _launch_name(), _starts[folder]
    # A peer may still be finishing the launch's previous trace in this folder.
    deadline = time.monotonic() + _PEER_SECONDS
    while force and number and is_running(folder, _hashed(f"{name} {number - 1}")):
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    manifest = Manifest(
        launch=_hashed(f"{name} {number}"),
        command=tuple(command),
        options=options,
        starts=1,
        nodes=_node(),
    )
    with claim(folder, manifest, force):
        _starts[folder] += 1
        yield


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _node() -> dict[str, str]:
    """This machine's entry in `Manifest.nodes`."""
    if not _is_multi_node():
        return {}
    launcher = _torchrun_folder() or f"{platform.node()} {os.getppid()}"
    return {os.environ.get("GROUP_RANK", ""): _hashed(launcher)}


def _is_multi_node() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"


def _torchrun_folder() -> str | None:
    """Each torchrun process makes a folder with a random name, and keeps it over restarts."""
    # Of the form <that folder>/attempt_<n>/<local rank>/error.json.
    file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    return str(Path(file).parent.parent.parent) if file else None


def _launch_name() -> str:
    env = os.environ
    slurm_job = f"{env.get('SLURM_JOB_ID')} {env.get('SLURM_RESTART_COUNT')}"
    # A run id can be one that the user gives every time, so it only counts across machines.
    if _is_multi_node():
        shared = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "GROUP_WORLD_SIZE")
        return f"{[env.get(name) for name in shared]} {slurm_job}"
    if folder := _torchrun_folder():
        return folder
    if "SLURM_STEP_ID" in env and env.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return f"{slurm_job} {env['SLURM_STEP_ID']}"
    if multiprocessing.parent_process() is not None:
        # Random for each main process, and inherited by its workers.
        return hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()
    return uuid.uuid4().hex


def child_variables(folder: Path) -> dict[str, str]:
    """The environment variables that make a Python process record into `folder`."""
    return {VARIABLE: str(folder), "PYTHONPATH": python_path_with(_BOOT)}


def tuning_variables(job: Path) -> dict[str, str]:
    """Those that make the first process which imports torch write its model and calls to `job`."""
    return {"INDUCTOR_TRACE_TUNE": str(job), "PYTHONPATH": python_path_with(_BOOT)}


def number_in_environment(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def inherited_folder() -> Path | None:
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None
