"""npugraph beside eager, ONNX Runtime, Inductor, TorchScript, Static Runtime and CUDA graphs.

Usage: python -m tools.bench.npugraph [PART ...] [--models mlp,lstm] [--no-inductor] [--device cuda]

The parts are inference, training, first-result, build and large; the default is all. Rounds of the
contenders are interleaved, and each figure is the median over the rounds of its ratio to eager.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import npugraph_backend

from .._timing import race
from .models import NAMES, SMALL, build

PARTS = ("inference", "training", "first-result", "build", "large")


def compiled(model: nn.Module, args: argparse.Namespace) -> dict[str, Any]:
    torch.compiler.reset()
    found = {"eager": model, "npugraph": torch.compile(model, backend="npugraph")}
    if args.device == "cuda":
        found["cudagraphs"] = torch.compile(model, backend="cudagraphs")
    if args.inductor:
        found["Inductor"] = torch.compile(model)
    if args.inductor and args.device == "cuda":
        found["reduce-overhead"] = torch.compile(model, mode="reduce-overhead")
    return found


def scripted(model: nn.Module, example: Tensor) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frozen = torch.jit.freeze(torch.jit.trace(model, example, check_trace=False))
    if not example.is_cpu:
        return {"jit.freeze": frozen}
    static = torch._C._jit_to_static_module(frozen._c)  # type: ignore[attr-defined]
    return {"jit.freeze": frozen, "Static Runtime": static}


def onnx_runtime(model: nn.Module, example: Tensor) -> Callable[[], Any]:
    """On one thread, with all its graph optimizations, from NumPy to NumPy."""
    import onnxruntime

    program: Any = torch.onnx.export(model, (example,), input_names=["x"], verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), settings)
    inputs = {"x": example.numpy()}
    return lambda: session.run(None, inputs)[0]


@torch.no_grad()
def inference(name: str, args: argparse.Namespace) -> None:
    model, example = build(name, args.device)
    found = compiled(model, args) | {"capture": npugraph_backend.capture(model, example)}
    if args.device == "cpu":
        for option, value in (("cpu_exact", True), ("cpu_native", False)):
            captured = npugraph_backend.capture(model, example, options={option: value})
            found[f"capture({option}={value})"] = captured
    found |= scripted(model, example)
    calls: dict[str, Callable[[], Any]] = {n: partial(f, example) for n, f in found.items()}
    if args.device == "cpu":
        calls["ONNX Runtime"] = onnx_runtime(model, example)
    race(f"inference, {name}", calls, args.device)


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
    parser.add_argument("--models", help="By default all in inference, and else the small ones.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-inductor", dest="inductor", action="store_false")
    args = parser.parse_args()
    parts, models = args.parts or PARTS, args.models.split(",") if args.models else []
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
            for name in models or (NAMES if part == "inference" else SMALL):
                each[part](name, args)


if __name__ == "__main__":
    main()
