"""Time a candidate against eager, in rounds that alternate so that both meet the same load."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from .runner import Runner

_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_SECONDS = 4, 60, 20.0
_ROUND_SECONDS, _MOST_REPEATS = 0.05, 50
_PRECISE = 0.015
# Student's t at 97.5%, from 3 degrees of freedom on.
_T = (3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13, 2.12, 2.1)


class Timing(NamedTuple):
    speedup: float
    speedup_range: tuple[float, float]
    call_seconds: float
    p99_seconds: float
    by_sample: list[float]


def against_eager(eager: Runner, candidate: Runner, to_beat: float) -> Timing:
    """Ends once the speed-up is known well, or is surely below `to_beat`."""
    samples = candidate.samples
    weights = [sample.weight / sum(s.weight for s in samples) for sample in samples]
    repeats = min(math.ceil(_ROUND_SECONDS / sum(map(eager.time, samples))), _MOST_REPEATS)
    calls: list[list[float]] = [[] for _ in samples]
    logs: list[float] = []
    start = perf_counter()
    while True:
        means = [0.0, 0.0]
        for side in (0, 1) if len(logs) % 2 else (1, 0):
            for sample, weight, times in zip(samples, weights, calls, strict=True):
                taken = [(eager, candidate)[side].time(sample) for _ in range(repeats)]
                means[side] += weight * statistics.fmean(taken)
                times += taken * side
        logs.append(math.log(means[0] / means[1]))
        if len(logs) < _FEWEST_ROUNDS:
            continue
        mean = statistics.fmean(logs)
        margin = _T[min(len(logs) - _FEWEST_ROUNDS, len(_T) - 1)] * statistics.stdev(logs)
        margin /= math.sqrt(len(logs))
        spent = len(logs) == _MOST_ROUNDS or perf_counter() - start > _MOST_SECONDS
        if spent or margin < _PRECISE or mean + margin < math.log(to_beat):
            by_sample = list(map(statistics.fmean, calls))
            return Timing(
                math.exp(mean),
                (math.exp(mean - margin), math.exp(mean + margin)),
                sum(map(math.prod, zip(weights, by_sample, strict=True))),
                _p99(calls, weights),
                by_sample,
            )


def _p99(calls: Sequence[Sequence[float]], weights: Sequence[float]) -> float:
    pairs = zip(calls, weights, strict=True)
    above = 0.0
    for time, weight in sorted(((t, w / len(ts)) for ts, w in pairs for t in ts), reverse=True):
        if (above := above + weight) > 0.01:
            return time
    raise AssertionError("the weights add up to 1")
