"""One run: the probes, then the benchmarks one at a time, then the checks side by side."""

from __future__ import annotations

import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from . import environment, plan
from .processes import Job, run_jobs
from .report import Report

# The probes and benchmarks may take this much of the budget. What they leave goes to the checks.
_BENCHMARK_SHARE = 0.45
_ENDING_SECONDS = 6


def check_device(device: str, output: Path, words: str, budget: float, at_once: int) -> int:
    start = time.monotonic()
    deadline, halfway = start + budget - _ENDING_SECONDS, start + budget * _BENCHMARK_SHARE
    wanted = [word.strip() for word in words.split(",")]

    def planned(no_inductor: str) -> tuple[list[Job], ...]:
        groups = plan.benchmarks(device, no_inductor), plan.checks(device, no_inductor)
        return tuple([j for j in jobs if any(w in j.name for w in wanted)] for jobs in groups)

    if not any(planned("")):
        raise ValueError(f"no check on {device} has {words!r} in its name")
    report = Report(output, _facts(device, [job for jobs in planned("") for job in jobs]))
    with tempfile.TemporaryDirectory(prefix="device-check-", ignore_cleanup_errors=True) as folder:
        variables = environment.child_environment(Path(folder, "metadata"))
        run = partial(run_jobs, scratch=Path(folder), environment=variables, note=report.note)
        usable, inductor = plan.probes(device)
        report.expect([usable])
        run([usable], deadline=deadline)
        if (found := report.results[usable.name]).status != "pass":
            raise ValueError(f"cannot use {device}: {found.summary}")
        report.expect([inductor])
        run([inductor], deadline=halfway)
        found = report.results[inductor.name]
        no_inductor = f"Inductor cannot compile here: {found.summary}" * (found.status != "pass")
        benchmarks, checks = planned(no_inductor)
        report.expect([*benchmarks, *checks])
        run(benchmarks, deadline=halfway if checks else deadline)
        # The longest begin first if others can pass them, and else last.
        checks.sort(key=lambda job: math.isinf(job.seconds) != (at_once > 2))
        run(checks, deadline=deadline, at_once=at_once)
    print(report)
    if report.exit_code == 2:
        print("device_check: some checks could not be made; see 'not run'", file=sys.stderr)
    return report.exit_code


def _facts(device: str, jobs: list[Job]) -> dict[str, Any]:
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(environment.ROOT), "describe", "--always", "--dirty"]
        commit = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=5)
    lacking = environment.missing(need for job in jobs for need in job.needs)
    if not shutil.which(os.environ.get("CXX", "g++")):
        lacking.append("a C++ compiler")
    names = "torch", "torch_npu", "triton", "triton-ascend", "transformers"
    return {
        "device": device,
        "commit": commit and commit.strip(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "versions": {name: environment.installed(name) for name in names},
        "missing": lacking,
    }
