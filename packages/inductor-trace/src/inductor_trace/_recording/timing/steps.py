"""Find a program's steps among the things that it repeats, and the shapes that arrive."""

from __future__ import annotations

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from ..._format.times import Marker, Shapes, Steps
from .stacks import Place

_LATEST_STEPS = 10_000
_MOST_PLACES, _MOST_SHAPES, _MOST_TENSORS, _DEPTH = 64, 256, 8, 2
# Samples find the steps of an eager model only if they see nearly each call more than once.
_SEEN_AGAIN = 0.9
_SHORT_PAUSE_NS, _LONG_PAUSE_NS = 4 * 10**6, 16 * 10**6
_FIRST_SAMPLES, _FIRST_CALLS, _SAMPLES_A_CALL = 500, 50, 20

Arrival = tuple[Place, tuple[tuple[int, ...], ...]]


@dataclass
class _Series:
    last_ns: int
    compile_ns: int
    count: int = 0
    durations_ns: deque[int] = field(default_factory=lambda: deque(maxlen=_LATEST_STEPS))


class StepFinder:
    def __init__(self) -> None:
        self._series: dict[tuple[Marker, Place], _Series] = {}

    def mark(self, marker: Marker, place: Place, now_ns: int, compile_ns: int) -> None:
        """`compile_ns` is all compile time so far. A step in which it has grown is left out."""
        if (series := self._series.get((marker, place))) is None:
            if len(self._series) < _MOST_PLACES:
                self._series[marker, place] = _Series(now_ns, compile_ns)
            return
        if series.compile_ns == compile_ns and now_ns > series.last_ns:
            series.count += 1
            series.durations_ns.append(now_ns - series.last_ns)
        series.last_ns, series.compile_ns = now_ns, compile_ns

    def steps(self, markers: Iterable[Marker], on_cpu: float) -> Steps | None:
        """Of the surest kind of marker, the one that came most often.

        `on_cpu` is the share of the run in which the thread did not wait for a core.
        """
        order = [marker for marker in get_args(Marker) if marker in markers]
        found = [(k, s) for k, s in list(self._series.items()) if s.count and k[0] in order]
        if not found:
            return None
        (marker, place), series = min(found, key=lambda it: (order.index(it[0][0]), -it[1].count))
        times = sorted(time / 1e3 for time in series.durations_ns.copy())
        quartiles = statistics.quantiles(times, method="inclusive") if times[1:] else times
        return Steps(
            marker=marker,
            file=place[0],
            line=place[1],
            count=series.count,
            median_us=statistics.median(times),
            p99_us=times[math.ceil(0.99 * len(times)) - 1],
            range_us=(quartiles[0] * on_cpu, quartiles[-1]),
        )


class Sightings:
    """How often samples see each call of a model, and so how often they must be taken."""

    def __init__(self) -> None:
        self.seen_again = self._calls = self._samples = self._of_call = self._call_ns = 0
        self._shortest_call_ns = math.inf

    @property
    def follow_calls(self) -> bool:
        return self.seen_again >= _SEEN_AGAIN * self._calls

    def new_call(self) -> None:
        if self._calls > 1:  # The first may have begun before the account.
            self._shortest_call_ns = min(self._shortest_call_ns, self._call_ns)
        self._calls += 1
        self._of_call = self._call_ns = 0

    def add(self, since_last_ns: int, in_call: bool) -> None:
        self._samples += 1
        if in_call:
            self._of_call += 1
            self._call_ns += since_last_ns
            self.seen_again += self._of_call == 2

    def pause_ns(self) -> float:
        """Waking a thread is most of a sample's cost, so a long run gets fewer of them."""
        if self._samples < _FIRST_SAMPLES or self._shortest_call_ns == math.inf:
            return _SHORT_PAUSE_NS
        if self._calls >= _FIRST_CALLS and not self.follow_calls:
            return _LONG_PAUSE_NS
        return min(max(self._shortest_call_ns / _SAMPLES_A_CALL, _SHORT_PAUSE_NS), _LONG_PAUSE_NS)


class Arrivals:
    def __init__(self) -> None:
        self._counts: Counter[Arrival] = Counter()
        self.calls = self.unlisted = 0

    def add(self, place: Place, args: Any, kwargs: Any) -> None:
        key = place, tuple(_shapes((args, kwargs), _DEPTH + 1))[:_MOST_TENSORS]
        self.calls += 1
        if key in self._counts or len(self._counts) < _MOST_SHAPES:
            self._counts[key] += 1
        else:
            self.unlisted += 1

    def listed(self) -> tuple[Shapes, ...]:
        counts = self._counts.copy().most_common()
        return tuple(Shapes(*place, shapes, calls) for (place, shapes), calls in counts if shapes)


def _shapes(values: Any, depth: int) -> Iterator[tuple[int, ...]]:
    """Reads only plain tensors and containers, so that no code of the user's runs."""
    if isinstance(values, dict):
        values = list(dict.values(values))
    elif isinstance(values, Mapping):  # Such as a tokenizer's result, which is a `UserDict`.
        values = [getattr(values, "__dict__", {}).get("data")]
    elif type(values) not in (list, tuple):
        return
    for value in values[:_MOST_TENSORS]:
        if type(value) is torch.Tensor:
            if not value.is_nested:
                yield tuple(value.shape)
        elif depth and value is not None:
            yield from _shapes(value, depth - 1)
