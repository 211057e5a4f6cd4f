"""The gaps that make a count too low, so that `check` must not pass the trace.

A gap is stored as two texts. For these gaps, the text of `Gap.part` is a stored value with a fixed
form: it is written only from `Missing`, and `missing_in` is the one place that decodes it.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum

from . import words
from .model import Gap, Trace


class Missing(Enum):
    EVENTS = "compiles and graph breaks"
    END_OF_COMPILE = "compile {} of {}"
    PART_OF_PROGRAM = "part of the program"
    END_OF_PROGRAM = "the end of the program"
    PROCESS = "the process {}"
    COMPILE = "the compile {}"
    RANKS = "{} of the job's {} ranks"
    RECORD = "the damaged record at {}:{}"
    MORE_RECORDS = "{} more damaged records"
    GRAPH = "a graph"
    GRAPHS = "graphs"
    CACHED_GRAPHS = "graphs from the cache"
    FAILED_GRAPH = "a failed graph"
    CALLS = "kernel calls"
    SOME_CALLS = "{} kernel calls"
    TIMES = "kernel times"
    RUN_TIME = "the time of the whole run"
    MEMORY = "memory"

    def part(self, *details: object) -> str:
        """The value of `Gap.part`."""
        return self.value.format(*details)


# With these, graph breaks and recompiles can still be counted.
_ONLY_KERNELS = (
    Missing.GRAPH,
    Missing.GRAPHS,
    Missing.CACHED_GRAPHS,
    Missing.FAILED_GRAPH,
    Missing.CALLS,
    Missing.SOME_CALLS,
)
_MEASURES = {Missing.TIMES, Missing.RUN_TIME, Missing.MEMORY}


def why_incomplete(
    trace: Trace, *, kernels: bool = True, measures: Collection[Missing] = ()
) -> list[str]:
    """The reasons why its counts may be too low. The keywords say what else is needed of it."""
    unneeded = {None, *(() if kernels else _ONLY_KERNELS), *_MEASURES.difference(measures)}
    reasons = [f"{gap.part}: {gap.reason}" for gap in trace.gaps if missing_in(gap) not in unneeded]
    return [*filter(None, [words.abnormal_exit(trace.exit_code)]), *reasons]


def incomplete_note(trace: Trace) -> str | None:
    """One line for the top of a view."""
    if not (reasons := why_incomplete(trace)):
        return None
    more = f" (and {len(reasons) - 1} more)" if reasons[1:] else ""
    return f"The trace is incomplete: {reasons[0]}{more}"


def in_graph(part: str, graph_id: str) -> str:
    """The value of `Gap.part` for a gap in one graph."""
    return f"{part} of {graph_id}"


def missing_in(gap: Gap) -> Missing | None:
    for missing in Missing:
        form = missing.value.replace("{}", ".*")
        if re.fullmatch(f"{form}|{in_graph(form, '.*')}", gap.part, re.DOTALL):
            return missing
    return None
