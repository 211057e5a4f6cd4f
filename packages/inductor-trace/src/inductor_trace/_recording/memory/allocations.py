"""What torch's allocators hand out and take back, from its profiler with all other events off."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from time import perf_counter_ns
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._C._profiler import ProfilerActivity, RecordScope, _EventType

_PROBE_BYTES, _PROBES = 7, 8


class Event(NamedTuple):
    time_ns: float
    """On the clock of `perf_counter_ns`."""
    device: str
    address: int
    bytes: int
    """Negative if they are freed."""


class Allocations:
    """Sees the thread that makes it, and the threads that run its backward."""

    def __init__(self) -> None:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("the program's own profiler is running")
        config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()  # type: ignore[no-untyped-call]
        # Kineto reads this when first used, and else prints two lines at each start.
        with mock.patch.dict(os.environ, {"KINETO_LOG_LEVEL": "6", **os.environ}):
            torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
            torch.autograd._enable_profiler(
                config, {ProfilerActivity.CPU}, {RecordScope.USER_SCOPE}
            )  # type: ignore[call-arg]
        self._first = _probe()

    def end(self) -> list[Event]:
        last = _probe()
        result = torch.autograd._disable_profiler()
        events = sorted(_events(result.experimental_event_tree()), key=lambda it: it.time_ns)
        # The profiler has its own clock. The probes at both ends say how to read it.
        probes = [e.time_ns for e in events if e.bytes == _PROBE_BYTES and e.device == "cpu"]
        start, own_start = _match(self._first, probes[:_PROBES])
        end, own_end = _match(last, probes[-_PROBES:])
        rate = (end - start) / (own_end - own_start)
        return [Event(start + (e.time_ns - own_start) * rate, *e[1:]) for e in events]


def _probe() -> list[tuple[int, int]]:
    times = []
    for _ in range(_PROBES):
        before = perf_counter_ns()
        storage = torch.UntypedStorage(_PROBE_BYTES, device="cpu")  # type: ignore[no-untyped-call]
        times.append((before, perf_counter_ns()))
        del storage
    return times


def _match(probes: list[tuple[int, int]], own_times: list[float]) -> tuple[float, float]:
    """The moment of the quickest probe, on both clocks."""
    pairs = zip(probes, own_times, strict=True)
    (before, after), own = min(pairs, key=lambda pair: pair[0][1] - pair[0][0])
    return (before + after) / 2, own


def _events(nodes: Iterable[Any]) -> Iterator[Event]:
    for node in nodes:
        if node.tag == _EventType.Allocation:
            fields = node.extra_fields
            yield Event(node.start_time_ns, str(fields.device), fields.ptr, fields.alloc_size)
        else:
            yield from _events(node.children)
