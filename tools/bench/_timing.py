"""Times short calls side by side."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

Contenders = Mapping[str, Callable[[], Any]]


def race(
    title: str, contenders: Contenders, device: str = "cpu", rounds: int = 15
) -> dict[str, float]:
    """Check each contender against "eager", then print its speed-up over that."""
    # One thread's CPU time leaves out what other programs do to the machine.
    alone = device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter

    def seconds(call: Callable[[], Any], count: int) -> float:
        if device == "cpu" and not alone:
            time.sleep(0.1)  # Until the threads of the previous contender have stopped spinning.
        call()
        if device != "cpu":
            torch.accelerator.synchronize()
        start = clock()
        for _ in range(count):
            call()
        if device != "cpu":
            torch.accelerator.synchronize()
        return (clock() - start) / count

    results, counts = {}, {}
    for name, call in contenders.items():
        # Each has made as many calls when it is checked, since a call may train a model.
        seconds(call, 3)
        results[name] = torch.from_numpy(x) if isinstance(x := call(), np.ndarray) else x
        torch.testing.assert_close(
            results[name], results["eager"], rtol=1e-3, atol=1e-3, msg=f"{name} is wrong"
        )
        counts[name] = max(1, int(0.02 / seconds(call, 3)))
    times = [{n: seconds(call, counts[n]) for n, call in contenders.items()} for _ in range(rounds)]
    cells = [f"eager {statistics.median(t['eager'] for t in times) * 1e6:,.0f} us"]
    gains = {n: statistics.median(t["eager"] / t[n] for t in times) for n in list(contenders)[1:]}
    if device == "cpu" and not alone:
        # When the host takes a core away, all threads wait for it, which spoils most rounds.
        gains = {n: min(t["eager"] for t in times) / min(t[n] for t in times) for n in gains}
    cells += [f"{name} {gain:.2f}x" for name, gain in gains.items()]
    print(f"{title}: {', '.join(cells)}", flush=True)
    return gains
