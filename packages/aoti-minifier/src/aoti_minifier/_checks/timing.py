"""Times compiled code beside eager mode, for the cost of a workaround."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

import psutil
import torch

from .._case.watching import Timing
from .._torch.accelerator import wait_for_accelerator

SECONDS = 0.3
Maker = Callable[[], Callable[[], object]]


def quickest(eager: Maker, compiled: Maker) -> Timing:
    """The least seconds of two kinds of call, which take turns. Making a call is not timed."""
    best, turns = [float("inf")] * 2, 0
    started, others = time.perf_counter(), _others_cpu_seconds()
    while turns < 2 or time.perf_counter() < started + SECONDS:
        turns += 1
        for index, make in enumerate((eager, compiled)):
            call = make()
            wait_for_accelerator()
            start = time.perf_counter()
            call()
            wait_for_accelerator()
            best[index] = min(best[index], time.perf_counter() - start)
    # Threads that wait for a core can make a parallel loop many times slower.
    taken = (_others_cpu_seconds() - others) / (time.perf_counter() - started)
    busy = taken + torch.get_num_threads() > (os.cpu_count() or 1) + 0.5
    return Timing(best[0], best[1], busy)


def _others_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system + times.nice) - time.process_time()
