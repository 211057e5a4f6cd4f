"""What the fork server does once, so that its children need not."""

from __future__ import annotations

import contextlib
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch._inductor.compile_fx
from torch._inductor.cpu_vec_isa import pick_vec_isa

from .._case.job import Job
from .._errors import MachineError
from .._torch import accelerator, fast_build, harness, loading


@dataclass
class _Inherited:
    """What a server leaves ready for its children."""

    threads: int = field(default_factory=torch.get_num_threads)
    runtimes: Path = field(default_factory=fast_build.runtime_cache)
    warm: set[str] = field(default_factory=set)


inherited = _Inherited()


def prepare(job: Job, scratch: Path) -> None:
    """Do what every child would otherwise do again."""
    warnings.simplefilter("ignore")
    # A child hangs in its first parallel loop if its parent has ever run one.
    torch.set_num_threads(1)
    accelerator.hide_accelerator()
    loading.import_modules(job.case.setup)
    kind = "aoti" if job.case.setup.target == "aoti" else "jit"
    if job.task != "query" or kind in inherited.warm:
        return
    inherited.warm.add(kind)
    try:
        pick_vec_isa()  # its probes are kept in the user's own cache
        with contextlib.ExitStack() as stack:
            stack.callback(
                os.environ.update, TORCHINDUCTOR_CACHE_DIR=str(inherited.runtimes.parent)
            )
            if kind == "aoti" or not job.follows_run:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "cache")
            _warm_up(job, scratch)
    except Exception as error:
        report = harness.describe(error, "compile")
        if report.kind == "environment":
            raise MachineError(report.message) from error
        raise MachineError(
            f"Inductor cannot compile even a trivial program here: {report.message}"
        ) from error


def _warm_up(job: Job, scratch: Path) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1))
    program = torch.export.export(model, (torch.ones(2, 2),))
    target = "aoti" if job.case.setup.target == "aoti" else "inductor"
    build = fast_build.FastBuild(inherited.runtimes, scratch, lambda **event: None, until="runtime")
    with (
        torch.no_grad(),
        contextlib.suppress(fast_build.StagePassed),
        contextlib.ExitStack() as stack,
    ):
        if target == "aoti":
            stack.enter_context(build.installed())
        harness.compile_for(target, program, {}, str(scratch))(torch.ones(2, 2))
    torch._dynamo.reset()
