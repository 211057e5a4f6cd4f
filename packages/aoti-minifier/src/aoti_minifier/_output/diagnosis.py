"""A diagnosis in words, for the terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .._case.diagnosis import DIAGNOSIS_FILE, Diagnosis, Finding
from .._case.formats import read_saved
from .._case.script import forward_source
from .._case.watching import Checked
from .._common.text import counted
from .._errors import InputError
from .summary import SHOWN_LINES

SHOWN_PLACES = 12
_WHAT = {"aoti": "package", "export": "export"}


def diagnosis_lines(diagnosis: Diagnosis, out: Path) -> Iterator[str]:
    for number, finding in enumerate(diagnosis.findings, 1):
        yield from _finding_lines(number, finding, out)
        yield ""
    if not diagnosis.findings:
        checked = diagnosis.checked_calls or diagnosis.traced_calls
        yield "No fault was found in what was checked." if checked else "Nothing was checked."
    yield from checked_lines(diagnosis.checked, diagnosis.not_checked, diagnosis.traced_calls)
    if diagnosis.runs != "all" and diagnosis.functions:
        yield "Not checked: Dynamo's tracing."
    if diagnosis.status != "finished":
        cause = "The machine has a fault" if diagnosis.machine_fault else "The budget is spent"
        yield f"{cause}. Run the same command to resume."
    yield f"All of this is in {out / DIAGNOSIS_FILE}"


def _finding_lines(number: int, finding: Finding, out: Path) -> Iterator[str]:
    stage = f", at the stage {finding.stage}" if finding.stage else ""
    yield f"Finding {number}: {finding.kind} failure in {finding.function}{stage}"
    yield f"    {finding.message}"
    if finding.repro:
        yield f"Repro, with {counted(len(finding.ops), 'operator')}: {out / finding.repro}"
        with suppress(InputError, OSError):
            graph = read_saved((out / finding.repro).parent).case.graph
            yield from (
                f"    {line}" for line in (forward_source(graph) if graph else [])[:SHOWN_LINES]
            )
    yield from (f"Note: {note}" for note in finding.notes)
    if finding.workaround:
        yield f"Workaround, verified by running the program again: {finding.effect}."
        yield _cost(*finding.speedup)
        yield "Paste this at the top of the script:\n"
        yield finding.workaround.rstrip()
    elif finding.done == "finished":
        yield "No workaround was found."


def _cost(before: float | None, after: float | None) -> str:
    if before and after:
        return (
            f"The compiled code runs at {after:.2f} times eager's speed with it, "
            f"and at {before:.2f} without."
        )
    if after:
        return f"The compiled code then runs at {after:.2f} times eager's speed."
    return "Its cost in speed could not be measured."


def checked_lines(graphs: Sequence[Checked], gaps: Sequence[str], traced: int = 0) -> Iterator[str]:
    groups = defaultdict(list)
    for graph in graphs:
        if graph.checked:
            groups[graph.place, graph.compiler].append(graph)
    for (place, compiler), group in list(groups.items())[:SHOWN_PLACES]:
        checked, calls = sum(g.checked for g in group), sum(g.calls for g in group)
        what = _WHAT.get(compiler) or counted(len(group), f"{compiler} graph")
        extras = [" with gradients"] * any(g.gradients for g in group)
        extras += [", with fixed draws in place of random ones"] * any(g.random for g in group)
        amount = (
            f"{checked} of {counted(calls, 'call')}"
            if calls >= checked
            else counted(checked, "call")
        )
        yield f"Checked: {place}, {what}: {amount}{''.join(extras)}."
        if rounding := next(filter(None, (g.rounding for g in group)), ""):
            yield f"    Taken for rounding, which can move it that far: {rounding}."
    if len(groups) > SHOWN_PLACES:
        yield f"Checked: {counted(len(groups) - SHOWN_PLACES, 'more function')}."
    if traced:
        yield f"Checked: Dynamo's tracing, against a run in eager mode: {counted(traced, 'call')}."
    if not graphs:
        yield "Not checked: the program compiled nothing."
    yield from (f"Not checked: {gap.rstrip('.')}." for gap in gaps)
