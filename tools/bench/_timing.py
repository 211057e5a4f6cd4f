"""Times short calls side by side."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

Contenders = Mapping[str, Callable[[], Any]]


def race(title: str, contenders: Contenders, device: str = "cpu", rounds: int = 15) -> None:
    """Check each contender against "eager", then print its speed-up: the median over the rounds."""
    # One thread's CPU time leaves out what other programs do to the machine.
    alone = device == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if alone else time.perf_counter

    def seconds(call: Callable[[], Any], count: int) -> float:
        call()
        if device != "cpu":
            torch.accelerator.synchronize()
        start = clock()
        for _ in range(count):
            call()
        if device != "cpu":
            torch.accelerator.synchronize()
        return (clock() - start) / count

    expected, counts = contenders["eager"](), {}
    for name, call in contenders.items():
        seconds(call, 3)
        result = torch.from_numpy(found) if isinstance(found := call(), np.ndarray) else found
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3, msg=f"{name} is wrong")
        counts[name] = max(1, int(0.02 / seconds(call, 3)))
    times = [{n: seconds(call, counts[n]) for n, call in contenders.items()} for _ in range(rounds)]
    cells = [f"eager {statistics.median(t['eager'] for t in times) * 1e6:,.0f} us"]
    for name in list(contenders)[1:]:
        cells.append(f"{name} {statistics.median(t['eager'] / t[name] for t in times):.2f}x")
    print(f"{title}: {', '.join(cells)}", flush=True)
