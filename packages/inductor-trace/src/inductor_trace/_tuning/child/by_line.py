"""Eager's operators beside the compiled kernels, by source line."""

from __future__ import annotations

import linecache
import sys
from collections import defaultdict
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._analysis.totals import Totals
from ..._format.load import load
from ..._recording.record import record
from ..._recording.timing.stacks import NOWHERE, Place, user_place
from ..result import LineTimes
from .job import Job
from .runner import Runner

_PASSES = 3


class _OperatorTimes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seconds: defaultdict[Place, float] = defaultdict(float)
        self._made_by: dict[int, Place] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A backward operator counts for the line that made its node, as a backward kernel does.
        if node := torch._C._current_autograd_node():
            place = self._made_by.get(node._sequence_nr(), NOWHERE)
        else:
            place = user_place(sys._getframe())
            self._made_by.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        start = perf_counter()
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize()
        self.seconds[place] += perf_counter() - start
        return result


def compare_lines(eager: Runner, job: Job, code: str, folder: Path) -> tuple[LineTimes, ...]:
    """Each sample counts once. Lines that no Inductor kernel has are left out."""
    with record(folder, profile=True, skip=["graph_diagram", "orig_fx_graph_diagram"]):
        candidate = Runner(job, code)
        for _ in range(1 + _PASSES):
            for sample in job.samples:
                candidate.time(sample)
    trace = load(folder)
    # A graph's first run is not timed, and counts as a mean one.
    compiled: defaultdict[Place, float] = defaultdict(float)
    for total in Totals(trace).lines:
        for cost, graph, _ in total.parts:
            compiled[total.key] += cost * (1 + 1 / graph.runs) if graph.runs else 0
    if not any(compiled.values()):
        return ()
    for sample in job.samples:
        eager.time(sample)
    with _OperatorTimes() as operators:
        for _ in range(_PASSES):
            for sample in job.samples:
                eager.time(sample)
    traced = {(f.file, f.line) for g in trace.graphs for o in g.origins for f in o.stack[-1:]}
    lines = [
        LineTimes(
            place[0],
            place[1],
            linecache.getline(*place).strip(),
            operators.seconds[place] * 1e6 / _PASSES / len(job.samples),
            compiled[place] / (1 + _PASSES) / len(job.samples),
        )
        for place in {*compiled, *(traced & operators.seconds.keys())}
    ]
    return tuple(sorted(lines, key=lambda line: -max(line.eager_us, line.compiled_us)))
