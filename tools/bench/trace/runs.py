"""Run the workload in a fresh process: plainly, under inductor-trace, or under a peer."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

from .._child import Usage, measure

WORKLOAD = Path(__file__).with_name("workload.py")
TRACE = [sys.executable, "-m", "inductor_trace"]
VIEWS = "report,graph_diagram,orig_fx_graph_diagram"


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
