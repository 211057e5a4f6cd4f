"""One model, in inference or in training."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..judging import Subject, Verdict
from ..plan import Plan, Task
from ..samples import EagerError, Sample, judge_sample, source_of
from . import coverage
from .zoo import MODELS

_TOLERANCE = 1e-4, 1e-4
_BUILD = """\
def build():
    torch.manual_seed(0)
    model = {name}().train({training})
    calls = [[x.to({device!r}) for x in model.example()] for _ in range(2)]
    return model.to({device!r}), calls"""


def tasks() -> Iterator[Task]:
    for model in MODELS:
        for phase in ("inference", "training"):
            yield Task(f"models.{model.__name__.lower()}.{phase}", "models")


def judge_model(task: Task, plan: Plan, subject: Subject) -> Verdict:
    _, name, phase = task.name.split(".")
    [model] = [model for model in MODELS if model.__name__.lower() == name]
    build = _BUILD.format(name=model.__name__, training=phase == "training", device=plan.device)
    sample = Sample(f"{source_of(model)}\n\n\n{build}", phase == "training", False, _TOLERANCE)
    torch.compiler.reset()
    try:
        with coverage.listening() as counted:
            verdict = judge_sample(sample, subject)
    except EagerError as error:
        return Verdict(
            "refused", f"eager cannot run this on {plan.device}: {error}", torch_fault=True
        )
    if counted.total:
        found = counted
    elif verdict.result == "pass":
        found = coverage.profiled(sample, subject.backend)
    else:  # Where it fell back to, another compiler perhaps, is not known.
        return verdict
    return replace(verdict, share=found.share, missing=dict(found.missing.most_common()))
