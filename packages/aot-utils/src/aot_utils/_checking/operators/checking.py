"""One operator in one dtype: a verdict for each sample, then for each mode, then for all."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch

from ..._common.text import counted, error_line
from ..._torch import opinfo
from ..judging import Subject, Verdict
from ..plan import MODES, Plan, Task
from ..results import SEVERITY
from ..samples import EagerError, Sample, judge_sample
from .choosing import Arguments, most_varied
from .recording import Call, NotPrintableError, record
from .variants import samples_for

# With no dtype chosen, an operator is checked in the first of these that it supports.
_USUAL = ("float32", "int64", "bool", "complex64", "float16")


def tasks(plan: Plan) -> Iterator[Task]:
    for name, supported in opinfo.operators(plan.device).items():
        chosen = [dtype for dtype in plan.dtypes or _USUAL if dtype in supported]
        for dtype in chosen if plan.dtypes else chosen[:1]:
            yield Task(f"ops.{name}.{dtype}", "ops", name, dtype)


def judge_operator(task: Task, plan: Plan, subject: Subject) -> Verdict:
    assert task.operator and task.dtype
    torch.compiler.reset()
    info = opinfo.Info(task.operator, task.dtype, plan.device)
    calls, reason = _calls(info, plan.samples)
    modes: dict[str, Verdict] = {}
    notes: list[str] = []
    for mode in (mode for mode in MODES if mode in plan.modes):
        # A backward that fails as it is would hide what the later modes have to show.
        trains = mode == "backward" or ("backward" in modes and modes["backward"].result == "pass")
        samples = samples_for(mode, info, calls, trains, plan.samples)
        if verdict := _judge_mode(samples, subject, notes):
            modes[mode] = verdict
    if not modes:
        why = reason or f"it has no sample for {' or '.join(plan.modes)} that eager can run"
        return Verdict("refused", f"not checked, as {why}", torch_fault=True)
    results = {mode: verdict.result for mode, verdict in modes.items()}
    worst = _worst(list(modes.values()))
    if worst.result == "pass":
        notes += [f"torch cannot compile {m}" for m, v in modes.items() if v.result != "pass"]
        return Verdict("pass", "; ".join(dict.fromkeys(notes)), modes=results)
    mode = next(mode for mode, verdict in modes.items() if verdict is worst)
    return replace(worst, detail=f"{mode}: {worst.detail}", modes=results)


def _calls(info: opinfo.Info, count: int) -> tuple[list[Call], str]:
    """The recorded calls, and why there are none if so."""
    reasons = []

    def recorded(samples: Iterable[Arguments]) -> Iterator[Call]:
        for args, kwargs in samples:
            try:
                yield record(info.function, args, kwargs)
            except NotPrintableError as error:
                reasons.append(str(error))
            except Exception as error:
                reasons.append(f"eager cannot run it ({error_line(error)})")

    with warnings.catch_warnings(action="ignore"):
        try:
            samples = info.samples()
        except Exception as error:
            return [], f"OpInfo cannot make its samples ({error_line(error)})"
        calls = list(islice(recorded(most_varied(samples)), count))
        if info.is_binary and calls:  # OpInfo has few samples like `x * 2`.
            with_number = (((args[0], 2, *args[2:]), kw) for args, kw in most_varied(samples))
            calls += recorded(islice(with_number, 1))
    return calls, "" if calls else next(iter(reasons), "")


def _judge_mode(samples: Iterable[Sample], subject: Subject, notes: list[str]) -> Verdict | None:
    verdicts = []
    for sample in samples:
        try:
            seen, has_values = sample.in_eager
        except EagerError:
            continue
        if sample.backward and not any("gradient" in name for name in seen[0]):
            continue
        if not has_values:
            notes.append(
                "its values are random or arbitrary, so only shapes and dtypes are checked"
            )
        verdicts.append(judge_sample(sample, subject))
        if verdicts[-1].result == "wrong" and not verdicts[-1].torch_fault:
            break
    if not verdicts:
        return None
    left_out = sum(v.result == "refused" and v.torch_fault for v in verdicts)
    if 0 < left_out < len(verdicts):
        notes.append(f"torch cannot compile {left_out} of {counted(len(verdicts), 'sample')}")
    return _worst(verdicts)


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    """The backend's own fault comes before torch's. What torch refuses says nothing of it."""
    telling = [v for v in verdicts if not (v.result == "refused" and v.torch_fault)]
    return max(telling or verdicts, key=lambda v: (SEVERITY[v.result], not v.torch_fault))
