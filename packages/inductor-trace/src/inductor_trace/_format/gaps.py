"""The gaps that make a count too low, so that `check` must not pass the trace.

A gap is stored as two texts. For these gaps, the text of `Gap.part` is a stored value with a fixed
form: it is written only from `Missing`, and `missing_in` is the one place that decodes it.
"""

from __future__ import annotations

import re
from enum import Enum

from .model import Gap


class Missing(Enum):
    EVENTS = "compiles and graph breaks"
    END_OF_COMPILE = "compile {} of {}"
    PART_OF_PROGRAM = "part of the program"
    RECORD = "the damaged record at {}:{}"
    MORE_RECORDS = "{} more damaged records"
    GRAPH = "a graph"
    CALLS = "kernel calls"
    SOME_CALLS = "{} kernel calls"

    def part(self, *details: object) -> str:
        """The value of `Gap.part`."""
        return self.value.format(*details)

    @property
    def only_kernels(self) -> bool:
        """Whether graph breaks and recompiles can still be counted."""
        return self in (Missing.GRAPH, Missing.CALLS, Missing.SOME_CALLS)


def in_graph(part: str, graph_id: str) -> str:
    """The value of `Gap.part` for a gap in one graph."""
    return f"{part} of {graph_id}"


def missing_in(gap: Gap) -> Missing | None:
    for missing in Missing:
        form = missing.value.replace("{}", ".*")
        if re.fullmatch(f"{form}|{in_graph(form, '.*')}", gap.part, re.DOTALL):
            return missing
    return None
