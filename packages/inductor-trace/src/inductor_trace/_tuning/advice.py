"""The sentences about a winner, which the terminal and the page share."""

from __future__ import annotations

from pathlib import Path

from .._common.text import counted
from .._format import words
from .result import Candidate, Tuning, Workload


def winner(result: Tuning) -> Candidate:
    return next(candidate for candidate in result.candidates if candidate.name == result.best)


def gain(result: Tuning) -> str:
    best = winner(result)
    script = f", and the script about {result.script_speedup:.2f}x" if result.script_speedup else ""
    text = f"once warm, the model runs {best.speedup:.2f}x as fast{script}."
    if best.first_calls_us and best.break_even_calls:
        cost, calls = words.duration(best.first_calls_us), counted(best.break_even_calls, "call")
        text += f" Its first calls cost {cost} more, so a run of under {calls} gets slower."
    return text


def where_to_paste(work: Workload) -> str:
    where = f", before {Path(work.file).name}:{work.line} first runs" if work.file else ""
    return f"Paste this after the model is built{where}:"


def timed_on(work: Workload) -> str:
    calls, shapes = counted(work.calls, "call"), counted(work.shapes, "shape")
    return f"Timed on {work.sampled} of {calls}, which had {shapes}"
