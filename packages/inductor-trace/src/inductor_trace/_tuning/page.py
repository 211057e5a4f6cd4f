"""The result of `tune` as a page: the race, and when each candidate has paid for its compile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._views.static import render_page
from .result import EAGER, Candidate, Tuning

# The plot's area in the page's drawing, and how many candidates it can tell apart.
_WIDTH, _HEIGHT, _CURVES = 1000, 240, 6
_POINTS = 120
_LOWEST = -0.5


def render_tuning(result: Tuning) -> str:
    timed = [candidate for candidate in result.candidates if candidate.speedup]
    ends = (max(c.speedup_range or (c.speedup or 0,)) for c in timed)
    return render_page(
        "tune.html",
        (),
        result=result,
        eager=EAGER,
        best=next(c for c in result.candidates if c.name == result.best),
        longest=max(ends, default=1.0),
        plot=_break_even([c for c in timed if not c.problem and c.name != EAGER][:_CURVES]),
    )


def saved(candidate: Candidate, calls: float) -> float:
    """The share of eager's time that it has saved after so many calls, its first ones counted."""
    own = calls * (candidate.call_us or 1)
    return 1 - (own + (candidate.first_calls_us or 0)) / (own * (candidate.speedup or 1))


def _break_even(candidates: Sequence[Candidate]) -> dict[str, Any] | None:
    if not candidates:
        return None
    powers = math.ceil(math.log10(max(c.break_even_calls or 100 for c in candidates))) + 2
    top = max(0.1, math.ceil(10 * max(saved(c, 10**powers) for c in candidates)) / 10)

    def x(calls: float) -> float:
        return round(_WIDTH * math.log10(calls) / powers, 1)

    def y(share: float) -> float:
        return round(_HEIGHT * (top - max(share, 2 * _LOWEST)) / (top - _LOWEST), 1)

    counts = [10 ** (powers * n / _POINTS) for n in range(_POINTS + 1)]
    return {
        "curves": [
            {
                "candidate": c,
                "points": " ".join(f"{x(n)},{y(saved(c, n))}" for n in counts),
                "even": c.break_even_calls and x(c.break_even_calls),
            }
            for c in candidates
        ],
        "columns": [(x(10**power), f"{10**power:,}") for power in range(powers + 1)],
        "rows": [(y(share), f"{share:+.0%}") for share in (top, _LOWEST)],
        "zero": y(0),
    }
