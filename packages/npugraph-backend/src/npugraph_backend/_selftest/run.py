"""Runs the self-test."""

from __future__ import annotations

import statistics
import time
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._capture.captured import capture
from .._common.text import error_line, search_words
from .._drivers import DRIVERS
from .._replay.registry import report, reset
from .._report import SkipWarning
from .._torch import npu
from .cases import CASES, Context


@dataclass(frozen=True)
class Result:
    name: str
    ok: bool
    detail: str = ""


@dataclass(frozen=True)
class Timing:
    driver: str
    eager_us: float
    compile_us: float
    capture_us: float

    def __str__(self) -> str:
        return (
            f"A 12-layer MLP ({self.driver}): eager {self.eager_us:.0f} us, torch.compile "
            f"{self.compile_us:.0f} us, capture {self.capture_us:.0f} us"
        )


def usable_device(name: str) -> torch.device:
    kind = name.partition(":")[0]
    if kind not in DRIVERS:
        raise ValueError(f"there is no driver for {name!r}; choose from {', '.join(DRIVERS)}")
    try:
        if kind == "npu":
            npu.api()
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use {name}: {error_line(error)}") from error


def select(words: str | None) -> list[str]:
    wanted = search_words(words)
    for word in wanted:
        if not any(word in name for name in CASES):
            raise ValueError(f"no case has {word!r} in its name; they are {', '.join(CASES)}")
    return [name for name in CASES if any(word in name for word in wanted)]


def check(name: str, device: torch.device, options: Mapping[str, object] | None = None) -> None:
    """Raise unless the case is right, and was replayed: to fall back is no pass."""
    torch.compiler.reset()
    reset()
    torch.manual_seed(0)
    context = Context(device, dict(options or {}))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkipWarning)
        CASES[name](context)
    found = report()
    # The Python loop is a working driver, and the benchmark's line names it.
    causes = {skip.cause for skip in found.skips} - {"python_loop"}
    if not found.replays or not context.expected_skips <= causes <= context.allowed_skips:
        raise AssertionError(f"it was not recorded as expected:\n{found}")


def run_case(name: str, device: torch.device) -> Result:
    try:
        check(name, device)
    except Exception:
        return Result(name, False, traceback.format_exc(limit=-4))
    return Result(name, True)


@torch.no_grad()
def benchmark(device: torch.device) -> Timing:
    reset()
    layers = (layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.ReLU()))
    model, x = nn.Sequential(*layers).to(device), torch.randn(1, 64, device=device)
    functions: list[Any] = [model, torch.compile(model, backend="npugraph"), capture(model, x)]
    rounds: list[list[float]] = [[], [], []]
    for _ in range(7):
        for function, times in zip(functions, rounds, strict=True):
            function(x).cpu()
            start = time.perf_counter()
            for _ in range(100):
                y = function(x)
            y.cpu()
            times.append((time.perf_counter() - start) * 1e4)
    return Timing(report().graphs[-1].driver, *map(statistics.median, rounds))
