"""A result in words, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from .._case.failure import Unsure
from .._case.formats import Result, read_saved
from .._case.script import forward_source
from .._common.text import counted
from .folder import ISSUE, REPRO

SHOWN_LINES, SHOWN_DIFFERENCES = 30, 5
_NEEDS = {
    "values": "the real values of",
    "strides": "the strides of",
    "dynamic": "the dynamic dimensions of",
    "weights": "as weights or constants",
    "gradients": "the gradients of",
    "settings": "the settings",
}
_NOT_NEEDED = {
    "values": "real values",
    "strides": "strides",
    "dynamic": "dynamic dimensions",
    "settings": "settings",
}


def result_summary(result: Result, out: Path) -> Iterator[str]:
    repro, size = out / REPRO, counted(len(result.ops), "operator")
    if result.status in ("no_failure", "inconclusive"):
        if result.unsure:
            yield from unsure_lines(result.unsure)
        elif result.notes:
            yield "No failure to minify was found."
        else:
            yield "The program does not fail: it compiles, runs and agrees with eager."
        yield from (f"Note: {note}" for note in result.notes)
    elif result.status == "unrepeatable":
        yield f"The failure does not repeat: {result.failure}"
        yield f"The last case that failed is {repro}. For a flaky failure, raise --tries."
    elif result.status == "budget_spent":
        best = f"The best repro so far has {size}: {repro}. " if result.failure else ""
        yield f"The budget is spent. {best}Run the same command to resume."
    else:
        spent = f"{counted(result.queries, 'query')} and {result.seconds:.0f} s"
        yield f"Minified from {result.original_ops} to {size} in {spent}."
        yield f"{result.failure}\n"
        graph = read_saved(out).case.graph
        lines = forward_source(graph) if graph else []
        yield from (f"    {line}" for line in lines[:SHOWN_LINES])
        yield "    ...\n" if lines[SHOWN_LINES:] else ""
        yield from needs_lines(result)
        yield from (
            f"Another failure is saved in {out / k}: {v}" for k, v in result.other_failures.items()
        )
        yield from (f"Note: {note}" for note in result.notes)
        yield f"Confirmed on a standard build: {repro}. For a bug report: {out / ISSUE}"


def unsure_lines(unsure: Unsure) -> list[str]:
    """By how much the results differ, and why that is taken for no fault or was not checked."""
    # What was measured comes before what is random, and the largest difference first.
    ranked = sorted(unsure.differences, key=lambda m: (m.cause != "nan", -(m.largest or 0)))
    lines = [f"    {difference}" for difference in ranked[:SHOWN_DIFFERENCES]]
    if rest := ranked[SHOWN_DIFFERENCES:]:
        lines.append(f"    and {len(rest)} more")
    if unsure.explained:
        first = "No fault was found, but the results are not the same as eager's:"
        return [first, *lines, f"This is taken for no fault, since {unsure.reason}."]
    first = "Could not check whether the results are right:"
    return [first, *lines, f"This may be a fault or not, since {unsure.reason}."]


def effort(queries: int, seconds: float) -> str:
    return f"{counted(queries, 'query')}, {seconds:.0f} s"


def needs_lines(result: Result) -> list[str]:
    lines = [f"Needs {_NEEDS[k]}: {', '.join(names)}" for k, names in result.needs.items() if names]
    if spare := [words for key, words in _NOT_NEEDED.items() if result.needs.get(key) == []]:
        lines.append(f"Does not need: {', '.join(spare)}")
    return lines
