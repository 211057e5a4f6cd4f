"""The result of `tune` as a page: the race, and when each candidate has paid for its compile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._views.templates import render_page
from . import advice
from .result import EAGER, Candidate, Tuning

# The plot's area in the page's drawing, and how many candidates it can tell apart.
_WIDTH, _HEIGHT, _CURVES = 1000, 240, 6
_POINTS = 120
_LOWEST = -0.5


def render_tuning(result: Tuning) -> str:
    timed = [candidate for candidate in result.candidates if candidate.speedup]
    ends = (max(c.speedup_range or (c.speedup or 0,)) for c in timed)
    paying = [c for c in timed if c.break_even_calls and not c.problem]
    paying.sort(key=lambda candidate: candidate.name != result.best)
    return render_page(
        "tune.html",
        (),
        result=result,
        eager=EAGER,
        advice=advice,
        longest=max(ends, default=1.0),
        plot=_break_even(paying[:_CURVES]),
    )


def saved(candidate: Candidate, calls: float) -> float:
    """The share of eager's time that it has saved after so many calls, its first ones counted."""
    own = calls * (candidate.call_us or 1)
    return 1 - (own + (candidate.first_calls_us or 0)) / (own * (candidate.speedup or 1))


def _break_even(candidates: Sequence[Candidate]) -> dict[str, Any] | None:
    if not candidates:
        return None
    evens = [math.log10(c.break_even_calls or 1) for c in candidates]
    low, high = max(math.floor(min(evens) - 0.5), 0), math.ceil(max(evens)) + 1
    top = max(0.1, math.ceil(10 * max(saved(c, 10**high) for c in candidates)) / 10)

    def x(calls: float) -> float:
        return round(_WIDTH * (math.log10(calls) - low) / (high - low), 1)

    def y(share: float) -> float:
        return round(_HEIGHT * (top - max(share, 2 * _LOWEST)) / (top - _LOWEST), 1)

    counts = [10 ** (low + (high - low) * n / _POINTS) for n in range(_POINTS + 1)]
    return {
        "curves": [
            {
                "candidate": c,
                "points": " ".join(f"{x(n)},{y(saved(c, n))}" for n in counts),
                "even": c.break_even_calls and x(c.break_even_calls),
            }
            for c in candidates
        ],
        "columns": [(x(10**power), f"{10**power:,}") for power in range(low, high + 1)],
        "rows": [(y(share), f"{share:+.0%}") for share in (top, _LOWEST)],
        "zero": y(0),
    }
