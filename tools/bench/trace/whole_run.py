"""Six real programs: the account of their time, their memory, and what `tune` gains."""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._child import Usage, measure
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
            plain = _passes(measure(sys.executable, script, env=ENV))
            profiled = _passes(measure(*_run(out, "--profile"), script, env=ENV))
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


def tuning(work: Path, _rounds: int) -> None:
    """What `tune` predicts and chooses, against each candidate pasted into the script."""
    for name in NAMES:
        script, out = JOBS / f"{name}.py", work / f"{name}-tune"
        with _empty_cache() as env:
            used = measure(*TRACE, "tune", "-o", out, "--force", "--json", script, env=env)
        result = json.loads(used.output)
        best, predicted = result["best"], result["script_speedup"]
        print(f"  {name}: {best}, {predicted:.2f}x in {used.cpu_seconds:.0f} CPU-s", flush=True)
        gains, spent = {"eager": 1.0}, 0.0
        with _empty_cache() as env:
            before = measure(sys.executable, script, env=env)
            for found in result["candidates"]:
                if not found["code"]:
                    spent += before.cpu_seconds
                    continue
                pasted = _variant(name, work, "# PASTE", found["code"], "pasted")
                run = measure(sys.executable, pasted, env=env, check=False)
                after, spent = measure(sys.executable, script, env=env), spent + run.cpu_seconds
                eager = statistics.fmean(min(_passes(usage)) for usage in (before, after))
                gain, before = 0 if run.exit_code else eager / min(_passes(run)), after
                gains[found["name"]] = gain if found["correct"] is not False else 0
                said = f"{found['speedup'] or 0:.2f} {found['problem'] or ''}"
                print(f"    {found['name']}: pasted {gain:.2f}; tune said {said}", flush=True)
        print(
            f"    pasted over predicted {gains[best] / predicted:.2f}; "
            f"over the best {gains[best] / max(gains.values()):.2f}; "
            f"CPU time over that of trying all {used.cpu_seconds / spent:.2f}",
            flush=True,
        )


@contextmanager
def _empty_cache() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield {**ENV, "TORCHINDUCTOR_CACHE_DIR": folder}


def _run(out: Path, option: str) -> list[object]:
    return [*TRACE, "run", "-q", "-o", out, "--force", "--skip", VIEWS, option]


def _shown(out: Path) -> Any:
    return json.loads(measure(*TRACE, "show", out, "--json").output)


def _passes(run: Usage) -> list[float]:
    """Each job goes through its work three times, and prints the seconds of each."""
    return [float(line) for line in run.output.splitlines()[-3:]]


def _variant(name: str, work: Path, old: str, new: str, suffix: str) -> Path:
    file = work / f"{name}_{suffix}.py"
    file.write_text((JOBS / f"{name}.py").read_text().replace(old, new))
    return file


def _ranged(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"
