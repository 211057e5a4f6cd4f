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

from .._child import measure
from .._paced import Paced, PassError, ratio, together
from .runs import TRACE, VIEWS

JOBS = Path(__file__).with_name("jobs")
NAMES = os.environ.get("JOBS", "policy,diffusion,encode,lora,resnet,generate").split(",")
# Compilers then run as direct children, so that their CPU time is counted.
ENV = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# torch's own profiler, with all its events, around the whole program. It sees one thread.
ALLOCATOR = """
import itertools, os, runpy, sys, torch
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
with torch.profiler.profile(profile_memory=True) as profile:
    runpy.run_path(sys.argv[1])
nodes = list(profile.profiler.kineto_results.experimental_event_tree())
for node in nodes:
    nodes += node.children
nodes.sort(key=lambda node: node.start_time_ns)
print(max(itertools.accumulate(getattr(node.extra_fields, "alloc_size", 0) for node in nodes)))
"""


def account(work: Path, rounds: int) -> None:
    """The parts against the program's own clock, and what --profile costs (eager programs)."""
    for name in NAMES:
        profile, paced = _run(out := work / f"{name}-time", "--profile"), _paced(name, work)
        with (
            Paced(sys.executable, paced, env=ENV) as plain,
            Paced(*profile, paced, env=ENV) as ours,
        ):
            costs = [ratio(ours, plain) for _ in range(1 + rounds)][1:]
        clock = sum(map(float, measure(*profile, JOBS / f"{name}.py", env=ENV).output.split()[-3:]))
        parts = _shown(out)["time_us"]["total"] / 1e6
        print(f"  {name}: cost {_ranged(costs)}; parts over clock {parts / clock:.3f}", flush=True)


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
    """What `tune` predicts and chooses, against each candidate pasted into the script."""
    for name in NAMES:
        script, out = JOBS / f"{name}.py", work / f"{name}-tune"
        with _empty_cache() as env:
            used = measure(*TRACE, "tune", "-o", out, "--force", "--json", script, env=env)
        result = json.loads(used.output)
        best, predicted = result["best"], result["script_speedup"]
        print(f"  {name}: {best}, {predicted:.2f}x in {used.cpu_seconds:.0f} CPU-s", flush=True)
        gains = {"eager": 1.0}
        with _empty_cache() as env, Paced(sys.executable, _paced(name, work), env=env) as eager:
            spent = 2 * together(eager)[0] + eager.cpu_seconds()
            for found in (found for found in result["candidates"] if found["code"]):
                with Paced(sys.executable, _paced(name, work, found["code"]), env=env) as pasted:
                    ratios, seconds = _gains(eager, pasted, rounds if found["name"] == best else 1)
                spent += seconds
                gains[found["name"]] = statistics.median(ratios) * (found["correct"] is not False)
                said = f"{found['speedup'] or 0:.2f} {found['problem'] or ''}"
                print(f"    {found['name']}: pasted {_ranged(ratios)}; tune {said}", flush=True)
        print(
            f"    pasted over predicted {gains[best] / predicted:.2f}; "
            f"over the best {gains[best] / max(gains.values()):.2f}; "
            f"CPU time over that of trying all {used.cpu_seconds / spent:.2f}",
            flush=True,
        )


def _gains(eager: Paced, pasted: Paced, rounds: int) -> tuple[list[float], float]:
    """From the third pass on, and the CPU time of the three passes that the script makes."""
    try:
        together(pasted)
        together(pasted)
        third, seconds = ratio(eager, pasted), pasted.cpu_seconds()
    except PassError as error:
        print(f"    the next one fails: {error}")
        return [0.0], pasted.cpu_seconds()
    return [third, *(ratio(eager, pasted) for _ in range(rounds - 1))], seconds


@contextmanager
def _empty_cache() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield {**ENV, "TORCHINDUCTOR_CACHE_DIR": folder}


def _run(out: Path, option: str) -> list[object]:
    return [*TRACE, "run", "-q", "-o", out, "--force", "--skip", VIEWS, option]


def _shown(out: Path) -> Any:
    return json.loads(measure(*TRACE, "show", out, "--json").output)


def _paced(name: str, work: Path, code: str = "") -> Path:
    """Each job goes through its work three times, and prints the seconds of each."""
    file = _variant(
        name, work, "for _ in range(3):", 'for _ in iter(input, ""):', "pasted" if code else "paced"
    )
    file.write_text(
        file.read_text().replace("perf_counter", "process_time").replace("# PASTE", code)
    )
    return file


def _variant(name: str, work: Path, old: str, new: str, suffix: str) -> Path:
    file = work / f"{name}_{suffix}.py"
    file.write_text((JOBS / f"{name}.py").read_text().replace(old, new))
    return file


def _ranged(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"
