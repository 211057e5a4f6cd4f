"""npugraph beside eager, Inductor, jit.trace with freeze, Static Runtime and cudagraphs.

Usage: python -m tools.bench.npugraph [PART ...] [--models mlp,lstm] [--no-inductor] [--device cuda]

The parts are inference, training, first-result, build and large; the default is all. Rounds of the
contenders are interleaved, and each figure is the median over the rounds of its ratio to eager.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import npugraph_backend

from .models import NAMES, build

PARTS = ("inference", "training", "first-result", "build", "large")
Contenders = dict[str, Callable[[], Any]]


def race(title: str, contenders: Contenders, device: str, rounds: int = 15) -> None:
    """Check each contender against eager, then time them."""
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
        torch.testing.assert_close(call(), expected, rtol=1e-3, atol=1e-3, msg=f"{name} is wrong")
        counts[name] = max(1, int(0.02 / seconds(call, 3)))
    times = [{n: seconds(call, counts[n]) for n, call in contenders.items()} for _ in range(rounds)]
    cells = [f"eager {statistics.median(t['eager'] for t in times) * 1e6:,.0f} us"]
    for name in list(contenders)[1:]:
        cells.append(f"{name} {statistics.median(t['eager'] / t[name] for t in times):.2f}x")
    print(f"{title}: {', '.join(cells)}", flush=True)


def compiled(model: nn.Module, args: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    found = {"eager": model, "npugraph": torch.compile(model, backend="npugraph")}
    if args.device == "cuda":
        found["cudagraphs"] = torch.compile(model, backend="cudagraphs")
    if args.inductor:
        found["Inductor"] = torch.compile(model)
    return found


def scripted(model: nn.Module, example: Tensor) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frozen = torch.jit.freeze(torch.jit.trace(model, example, check_trace=False))
    if not example.is_cpu:
        return {"jit.freeze": frozen}
    static = torch._C._jit_to_static_module(frozen._c)  # type: ignore[attr-defined]
    return {"jit.freeze": frozen, "Static Runtime": static}


@torch.no_grad()
def inference(name: str, args: argparse.Namespace) -> None:
    model, example = build(name, args.device)
    found = compiled(model, args) | {"capture": npugraph_backend.capture(model, example)}
    if args.device == "cpu":
        for option, value in (("cpu_exact", True), ("cpu_native", False)):
            captured = npugraph_backend.capture(model, example, options={option: value})
            found[f"capture({option}={value})"] = captured
    found |= scripted(model, example)
    race(f"inference, {name}", {n: partial(f, example) for n, f in found.items()}, args.device)


def training(name: str, args: argparse.Namespace) -> None:
    """Forward, loss and backward, with the gradients left in `.grad`. Dropout is off."""
    model, example = build(name, args.device)
    parameters, target = list(model.parameters()), torch.randn_like(model(example))

    def step(function: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
        for parameter in parameters:
            parameter.grad = None
        nn.functional.mse_loss(function(example), target).backward()
        return [parameter.grad for parameter in parameters]

    found = compiled(model, args)
    race(f"training, {name}", {n: partial(step, f) for n, f in found.items()}, args.device)


@torch.no_grad()
def large(args: argparse.Namespace) -> None:
    model, example = build("distilgpt2", args.device)
    torch.set_num_threads(2)
    found: dict[str, Any] = {
        "eager": model,
        "npugraph": torch.compile(model, backend="npugraph"),
        "capture": npugraph_backend.capture(model, example),
    }
    race("distilgpt2, 2 threads", {n: partial(f, example) for n, f in found.items()}, args.device)
    torch.set_num_threads(1)


def cpu_seconds() -> float:
    return sum(os.times()[:4])


@torch.no_grad()
def first_call(name: str, backend: str, device: str) -> None:
    """Runs in a new process. Dynamo is imported before the clock starts, for both backends."""
    model, example = build(name, device)
    function = torch.compile(model, backend=backend)
    start = cpu_seconds()
    function(example)
    print(cpu_seconds() - start)


def in_new_process(code: str, *arguments: str, empty_cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, empty_cache: folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
        env["TMPDIR"] = folder
        setup = "import sys; from tools.bench.npugraph.__main__ import *; "
        command = [sys.executable, "-c", setup + code, *arguments]
        return float(subprocess.check_output(command, env=env, text=True).split()[-1])


def first_result(name: str, args: argparse.Namespace) -> None:
    ours, theirs = (
        in_new_process(
            "first_call(*sys.argv[1:])",
            *(name, backend, args.device),
            empty_cache="TORCHINDUCTOR_CACHE_DIR",
        )
        for backend in ("npugraph", "inductor")
    )
    print(
        f"first result, {name}: npugraph {ours:.2f} CPU-s, cold Inductor {theirs:.1f} CPU-s, "
        f"{theirs / ours:.1f}x sooner",
        flush=True,
    )


def build_loop() -> None:
    start = cpu_seconds()
    npugraph_backend.npugraphify(lambda a: [a[0] + 1], options={"strict": True})([torch.ones(1)])
    print(cpu_seconds() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--models", default=",".join(NAMES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-inductor", dest="inductor", action="store_false")
    args = parser.parse_args()
    parts, models = args.parts or PARTS, args.models.split(",")
    if unknown := {*parts} - {*PARTS} | {*models} - {*NAMES}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    each = {"inference": inference, "training": training, "first-result": first_result}
    for part in parts:
        if part == "large":
            large(args)
        elif part == "build":
            cost = in_new_process("build_loop()", empty_cache="NPUGRAPH_CACHE_DIR")
            print(f"one-off build of the C++ loop: {cost:.0f} CPU-s")
        else:
            for name in models:
                each[part](name, args)


if __name__ == "__main__":
    main()
