"""The two ways into a race: a script, and a model with its calls."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._common.files import write_atomic
from .._common.text import counted, plain
from .._format import storage, words
from .._format.layout import REPORT
from .._format.storage import TraceError
from .._recording.launch import tuning_variables
from .page import render_tuning
from .race import LOGS, TRACE, Race, Settings, run_limited
from .result import Tuning, Workload

if TYPE_CHECKING:
    import torch

BUDGET = 1200.0
RESULT, CODE, _JOB = "tune.json", "best.py", "job.pt"


def tune(
    model: torch.nn.Module,
    calls: Iterable[Any],
    *,
    generate: bool = False,
    budget: float = BUDGET,
    candidates: Mapping[str, str] | None = None,
    k: str | None = None,
    precision: bool = False,
    max_memory_mb: float | None = None,
) -> Tuning:
    """Race ways to run `model` on these calls, and return the fastest that matches eager.

    The model is left as it is: run the result's `code` on it. A model in training mode is timed
    with its backward, unless gradients are off, and one in eval mode without gradients.

    Args:
        calls: Each is a tensor, a tuple of arguments, a dict of keywords, or `(args, kwargs)`.
        generate: The calls are those of `model.generate`.
        budget: Seconds for the whole race.
        candidates: Your own, as names and Python code that changes `model`.
        k: Of the others, try only those with one of these words in their names.
        precision: Also try lower precisions, which change the results.
        max_memory_mb: A candidate with a higher peak loses. For training, memory budgets are tried.
    """
    from .child.given import sampler_of

    settings = Settings(budget, dict(candidates or {}), k, precision, max_memory_mb)
    deadline = monotonic() + budget
    with _job_file() as job:
        work = sampler_of(model, calls, generate).write(job)
        return Race(job, settings, deadline, _say).run(work)


def tune_script(arguments: list[str], settings: Settings, folder: Path, force: bool) -> Tuning:
    """An earlier result in `folder` is replaced only once there is a new one."""
    _refuse(folder, force)
    deadline = monotonic() + settings.budget
    with _job_file() as job:
        work = _watch(arguments, job, settings.budget / 2)
        calls, shapes = counted(work.calls, "call"), counted(work.shapes, "shape")
        _say(f"Found {work.model}: {work.task}, {calls} of {shapes}")
        result = Race(job, settings, deadline, _say).run(work)
        for name in (LOGS, TRACE):
            shutil.rmtree(folder / name, ignore_errors=True)
        write_atomic(folder / RESULT, storage.encode(result))
        write_atomic(folder / CODE, f"{result.code or '# Do not compile.'}\n")
        write_atomic(folder / REPORT, render_tuning(result))
        for name in (LOGS, TRACE) if result.lines else (LOGS,):
            shutil.move(job.with_name(name), folder / name)
    return result


@contextmanager
def _job_file() -> Iterator[Path]:
    """It has the weights, so it is not kept."""
    with tempfile.TemporaryDirectory(prefix="inductor-trace-") as folder:
        yield Path(folder, _JOB)


def _say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def _refuse(folder: Path, force: bool) -> None:
    if (folder / RESULT).exists() and (folder / CODE).exists():
        if not force:
            raise TraceError(f"{folder} already holds a result; replace it with --force")
    elif folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise TraceError(f"{folder} holds other files; choose a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)


def _watch(arguments: list[str], job: Path, seconds: float) -> Workload:
    _say("Running the script in eager mode, until it has made enough calls")
    environment = {**os.environ, **tuning_variables(job)}
    exit_code = run_limited(arguments, seconds, env=environment, stdout=sys.stderr)
    if exit_code is None:
        raise TraceError(f"the script made too few calls in {seconds:.0f} s; raise --budget")
    if failure := words.abnormal_exit(exit_code):
        raise TraceError(f"{failure} in eager mode, so there is nothing to tune")
    if reason := storage.read_text(job.with_suffix(".error")):
        raise TraceError(reason)
    if not job.with_suffix(".json").exists():
        raise TraceError("the script's own process called no nn.Module that has parameters")
    return storage.read(job.with_suffix(".json"), Workload)
