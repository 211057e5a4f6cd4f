"""What Dynamo has recorded of its compiles: their times, graph breaks and failures."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from torch._dynamo.utils import get_compilation_metrics


@dataclass(frozen=True)
class Attempt:
    """What Dynamo recorded of one attempt to compile a frame."""

    seconds: float
    has_graph: bool
    graph_break: str
    failure: str


def last_attempt() -> object:
    """A marker for `attempts_since`."""
    records = get_compilation_metrics()
    return records[-1] if records else None


def attempts_since(last: object) -> list[Attempt]:
    newest_first = itertools.takewhile(
        lambda record: record is not last, reversed(get_compilation_metrics())
    )
    return [
        Attempt(
            seconds=(record.duration_us or 0) / 1e6,
            has_graph=bool(record.graph_op_count),
            graph_break=_headline(min(record.restart_reasons or [""])),
            failure=_headline(record.fail_reason or ""),
        )
        for record in reversed(list(newest_first))
        if record.is_forward and not record.is_runtime
    ]


def _headline(message: str) -> str:
    lines = [line.strip() for line in message.splitlines()]
    explanation = [line.removeprefix("Explanation: ") for line in lines if "Explanation: " in line]
    return ": ".join(lines[:1] + explanation[:1])
