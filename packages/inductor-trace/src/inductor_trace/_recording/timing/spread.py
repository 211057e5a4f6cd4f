"""How far a graph's mean time can be trusted."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Run(NamedTuple):
    sizes: tuple[int, ...]
    time_us: float
    on_cpu: float
    """The share of the run in which its thread had a core."""


def spread(runs: Sequence[Run]) -> tuple[float, float] | None:
    """The time of a quick run and of a slow one, as factors of the mean.

    They are the quartiles among runs of the same sizes, widened to hold the mean. The quick one
    leaves out the wait for a core, since a busy machine can slow every run alike.
    """
    groups = defaultdict(list)
    for run in runs:
        groups[run.sizes].append(run)
    low = sum(
        len(group) * _quartiles([run.time_us * run.on_cpu for run in group])[0]
        for group in groups.values()
    )
    high = sum(
        len(group) * _quartiles([run.time_us for run in group])[-1] for group in groups.values()
    )
    whole = sum(run.time_us for run in runs)
    return (min(low / whole, 1.0), max(high / whole, 1.0)) if whole else None


def _quartiles(times: list[float]) -> list[float]:
    return statistics.quantiles(times, method="inclusive") if times[1:] else times
