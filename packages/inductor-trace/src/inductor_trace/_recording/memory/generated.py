"""The user's line for each line of Inductor's Python wrapper that allocates."""

from __future__ import annotations

import bisect
import re

from ..._format.model import Graph


def source_lines(graph: Graph, code: str) -> dict[int, tuple[str, int]]:
    """A line's tensor is written by the call on it, or else by the next one."""
    calls = sorted(enumerate(graph.calls), key=lambda item: item[1].code_line)
    call_lines = [call.code_line for _, call in calls]
    # One C++ kernel holds many loops. The scheduler's `op3` writes `buf3`.
    loops = {
        (step.call, number): step.source
        for step in graph.steps
        for number in re.findall(r"op(\d+)", step.name)
    }
    places = {}
    for line, text in enumerate(code.split("\n"), 1):
        if (position := bisect.bisect_left(call_lines, line)) == len(calls):
            break
        index, call = calls[position]
        made = re.match(r"\s*buf(\d+) = ", text)
        if source := (made and loops.get((index, made[1]))) or next(iter(call.sources), None):
            places[line] = source.file, source.line
    return places
