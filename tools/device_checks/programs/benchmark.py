"""Usage: benchmark CONTENDER DEVICE. A small transformer, in turns with eager in one process."""

from __future__ import annotations

import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

from .probe import fail

ROUNDS, ROUND_SECONDS, WARM_UP_CALLS = 9, 0.05, 4
SHAPE = (4, 16, 64)
Step = Callable[[Tensor], list[Any]]


def infer(model: nn.Module, forward: Any, x: Tensor) -> list[Any]:
    with torch.no_grad():
        return [forward(x)]


def train(model: nn.Module, forward: Any, x: Tensor) -> list[Any]:
    model.zero_grad()
    output = forward(x)
    (output * x).sum().backward()
    return [output.detach(), *(weight.grad for weight in model.parameters())]


def seconds(step: Step, x: Tensor, calls: int) -> float:
    wait = (lambda: None) if x.is_cpu else torch.accelerator.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step(x)
    wait()
    return (time.perf_counter() - start) / calls


def compare(eager: Step, compiled: Step, device: str) -> str:
    # New inputs each time, so that a replay of stale ones is wrong.
    for _ in range(WARM_UP_CALLS):
        x = torch.randn(SHAPE, device=device)
        torch.testing.assert_close(compiled(x), eager(x), rtol=2e-3, atol=2e-3)
    calls = max(1, round(ROUND_SECONDS / seconds(eager, x, 3)))
    times = [(seconds(eager, x, calls), seconds(compiled, x, calls)) for _ in range(ROUNDS)]
    ratios = sorted(theirs / ours for theirs, ours in times)
    eager_us = statistics.median(theirs for theirs, _ in times) * 1e6
    spread = f"{ratios[1]:.2f} to {ratios[-2]:.2f}"
    return f"{statistics.median(ratios):.2f}x ({spread}) as fast as eager's {eager_us:,.0f} us"


def main(contender: str, device: str) -> None:
    settings: dict[str, Any] = {"mode" if contender == "reduce-overhead" else "backend": contender}
    figures = []
    for name, step in {"inference": infer, "training": train}.items():
        torch.manual_seed(0)
        # In training mode, since eager would else run each layer as one fused operator.
        layers = (
            nn.TransformerEncoderLayer(SHAPE[-1], 4, 128, 0.0, "gelu", batch_first=True)
            for _ in range(2)
        )
        model = nn.Sequential(*layers).to(device)
        own = copy.deepcopy(model)
        compiled = partial(step, own, torch.compile(own, fullgraph=True, **settings))
        figures.append(f"{name} {compare(partial(step, model, model), compiled, device)}")
        if contender == "npugraph":
            require_replays()
        elif counters["inductor"].pop("cudagraph_skips", 0):
            figures[-1] += ", not all recorded"
        print("; ".join(figures))  # A crash in training leaves the figure for inference.


def require_replays() -> None:
    import npugraph_backend

    print(report := npugraph_backend.report(), file=sys.stderr)
    if not report.replays:
        raise RuntimeError("nothing was replayed")
    npugraph_backend.reset()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        fail(error, 1)
