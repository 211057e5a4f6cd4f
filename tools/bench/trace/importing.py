"""Reading large `TORCH_TRACE` logs."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from statistics import median

from .._child import measure
from .runs import TRACE, megabytes, run_workload, tlparse


def importing(work: Path, rounds: int) -> None:
    """`import` with its report against tlparse, on a Llama step's log repeated under new ids."""
    if not (work / "llama-log").exists():
        run_workload("TORCH_TRACE", "llama", 2, work / "llama-log")
    step = next((work / "llama-log").iterdir()).read_bytes()
    log, out = work / "large.log", work / "imported"
    for size in (20e6, 200e6):
        with log.open("wb") as file:
            for number in range(round(size / len(step))):
                file.write(_renumbered(step, 100 * number))
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(measure(*TRACE, "import", log, "-o", out))
            shutil.rmtree(out)
            theirs.append(tlparse(log, out))
            shutil.rmtree(out)
        seconds, peer = (median(run.cpu_seconds for run in runs) for runs in (ours, theirs))
        print(
            f"{megabytes(log):3.0f} MB: {seconds:.1f} s, {seconds / peer:.2f}x tlparse's "
            f"{peer:.1f} s; memory {ours[0].peak_mb:.0f} MB, tlparse's {theirs[0].peak_mb:.0f} MB"
        )


def _renumbered(log: bytes, by: int) -> bytes:
    """Only headers change, so the payloads' checksums hold."""
    frame_id = re.compile(rb'^(V.*"frame_id": )(\d+)', re.MULTILINE)
    return frame_id.sub(lambda match: b"%s%d" % (match[1], int(match[2]) + by), log)
