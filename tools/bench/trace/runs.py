"""Run the workload in a fresh process: plainly, under inductor-trace, or under a peer."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

WORKLOAD = Path(__file__).with_name("workload.py")
TRACE = [sys.executable, "-m", "inductor_trace"]
VIEWS = "report,graph_diagram,orig_fx_graph_diagram"


@dataclass(frozen=True)
class Usage:
    output: str
    seconds: float
    cpu_seconds: float
    peak_mb: float


def measure(*command: str | Path, env: dict[str, str] | None = None) -> Usage:
    """Run a command to its end. CPU time and memory include its children."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=errors, env={**os.environ, **(env or {})}
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-3000:]}")
        return Usage(output.read(), seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3)


def run_workload(
    tool: str, model: str, layers: int, out: Path, cache: Path | None = None
) -> dict[str, float]:
    """`tool` leaves its files in `out`. Without `cache`, Inductor's cache is empty."""
    with tempfile.TemporaryDirectory() as empty:
        env = {
            "TORCHINDUCTOR_CACHE_DIR": str(cache or empty),
            # Compilers then run as direct children, so that their CPU time is counted.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        start: list[str | Path] = [sys.executable]
        if tool == "inductor-trace":
            start = [*TRACE, "run", "-q", "-o", out, "--force", "--skip", VIEWS]
        elif tool == "TORCH_COMPILE_DEBUG":
            env |= {"TORCH_COMPILE_DEBUG": "1", "TORCH_COMPILE_DEBUG_DIR": str(out)}
        elif tool == "TORCH_TRACE":
            env |= {"TORCH_TRACE": str(out), "INDUCTOR_PROVENANCE": "1"}
        output = measure(*start, WORKLOAD, model, str(layers), env=env).output
    costs: dict[str, float] = json.loads(output.splitlines()[-1])
    return costs


def tlparse(log: Path, out: Path) -> Usage:
    program = Path(sys.executable).with_name("tlparse")
    return measure(program, log, "-o", out, "--overwrite", "--no-browser", "--inductor-provenance")


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6
