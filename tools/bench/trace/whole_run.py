"""Six real programs: the account of their time, their memory, and what `tune` gains."""

from __future__ import annotations

import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any

from .._child import measure
from .runs import TRACE, VIEWS

JOBS = Path(__file__).with_name("jobs")
NAMES = os.environ.get("JOBS", "policy,diffusion,encode,lora,resnet,generate").split(",")
# Compilers then run as direct children, so that their CPU time is counted.
ENV = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# torch's own profiler, with all its events, around the whole program.
ALLOCATOR = """
import runpy, sys, torch
with torch.profiler.profile(profile_memory=True) as profile:
    runpy.run_path(sys.argv[1])
nodes, peak = list(profile.profiler.kineto_results.experimental_event_tree()), 0
for node in nodes:
    nodes += node.children
    peak = max(peak, getattr(node.extra_fields, "total_allocated", 0))
print(peak)
"""


def account(work: Path, rounds: int) -> None:
    """The parts against the program's own clock, and what --profile costs (eager programs)."""
    for name in NAMES:
        script, out, costs, sums = JOBS / f"{name}.py", work / f"{name}-time", [], []
        for _ in range(rounds):
            plain = _passes(sys.executable, script)
            profiled = _passes(*_run(out, "--profile"), script)
            costs.append(min(profiled) / min(plain))
            sums.append(_shown(out)["time_us"]["total"] / 1e6 / sum(profiled))
        steps = _shown(out)["run_time"]["steps"]
        print(f"  {name}: cost {_ranged(costs)}; parts over the clock {_ranged(sums)}; {steps}")


def memory(work: Path, _rounds: int) -> None:
    """The peak against the allocator's own count, in one pass of each program."""
    for name in NAMES:
        short = _variant(name, work, "for _ in range(3):", "for _ in range(1):", "short")
        short.write_text(short.read_text().replace("range(600)", "range(20)"))
        measure(*_run(out := work / f"{name}-memory", "--memory"), short, env=ENV)
        found = _shown(out)["memory"]
        truth = int(measure(sys.executable, "-c", ALLOCATOR, short, env=ENV).output.split()[-1])
        peak, lines = found["peak_bytes"], found["lines"]
        placed = sum(line["bytes"] for line in lines if line["file"]) / peak
        weights = sum(line["bytes"] for line in lines if line["role"] == "weight")
        print(
            f"  {name}: peak {peak / 1e6:.2f} MB, of which weights {weights / 1e6:.2f}; "
            f"the allocator's {truth / 1e6:.2f}; {placed:.1%} on a line"
        )


def tuning(work: Path, rounds: int) -> None:
    """The gain that `tune` predicts, against that of its code pasted into the script."""
    for name in NAMES:
        script = JOBS / f"{name}.py"
        used = measure(
            *TRACE, "tune", "-o", work / f"{name}-tune", "--force", "--json", script, env=ENV
        )
        result = json.loads(used.output)
        print(f"  {name}: {result['best']}, in {used.seconds:.0f} s; {result['workload']}")
        for found in result["candidates"]:
            print(f"    {found['name']}: {found['speedup']} {found['problem'] or ''}")
        if result["code"]:
            pasted = _variant(name, work, "# PASTE", result["code"], "pasted")
            gains = [
                min(_passes(sys.executable, script)) / min(_passes(sys.executable, pasted))
                for _ in range(rounds)
            ]
            print(
                f"    predicted {result['script_speedup']:.2f}; pasted {_ranged(gains)}", flush=True
            )


def _run(out: Path, option: str) -> list[object]:
    return [*TRACE, "run", "-q", "-o", out, "--force", "--skip", VIEWS, option]


def _shown(out: Path) -> Any:
    return json.loads(measure(*TRACE, "show", out, "--json").output)


def _passes(*command: object) -> list[float]:
    return [float(line) for line in measure(*command, env=ENV).output.splitlines()[-3:]]


def _variant(name: str, work: Path, old: str, new: str, suffix: str) -> Path:
    file = work / f"{name}_{suffix}.py"
    file.write_text((JOBS / f"{name}.py").read_text().replace(old, new))
    return file


def _ranged(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"
