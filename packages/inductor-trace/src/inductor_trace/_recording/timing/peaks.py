"""Measure how fast this machine multiplies matrices and moves memory."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from time import perf_counter

import torch

from ..._format.times import Peaks

# Large enough to fill the device, and for the copy to be larger than its caches.
_CPU_SIDE, _DEVICE_SIDE, _COPIED_BYTES = 768, 4096, 64 * 2**20
_RUNS = 4
_FIRST_PROCESS = os.getpid()


@functools.cache
def measure(device: str) -> Peaks | None:
    """None in a forked child, which would hang in a parallel loop if its parent has run one."""
    if os.getpid() != _FIRST_PROCESS:
        return None
    side = _CPU_SIDE if device == "cpu" else _DEVICE_SIDE
    with torch.no_grad(), torch.autocast(device, enabled=False):
        factor, product = torch.ones(2, side, side, dtype=torch.float32, device=device)
        multiplying = _quickest(lambda: torch.mm(factor, factor, out=product), device)
        source, target = torch.ones(2, _COPIED_BYTES // 4, dtype=torch.float32, device=device)
        copying = _quickest(lambda: target.copy_(source), device)
    return Peaks(2 * side**3 / multiplying / 1e9, 2 * _COPIED_BYTES / copying / 1e9)


def _quickest(run: Callable[[], object], device: str) -> float:
    best = math.inf
    for _ in range(_RUNS):
        start = perf_counter()
        run()
        if device != "cpu":
            torch.accelerator.synchronize()
        best = min(best, perf_counter() - start)
    return best
