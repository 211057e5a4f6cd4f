"""What a new process spends before its first result, in CPU-seconds."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch

import npugraph_backend

from .._child import measure
from . import peers
from .models import build

# Each prints its CPU time: once the library that holds its arrays is imported, and at the end.
_FROM_FILE = """
import time, {arrays}
imported = time.process_time()
{run}
print(imported, time.process_time())
"""
_STARTS = {
    "capture": (
        "torch",
        "import npugraph_backend\n"
        "npugraph_backend.capture('model.pt2')(torch.ones(1, 12, dtype=torch.long))",
    ),
    "torch.export.load": (
        "torch",
        "torch.export.load('model.pt2').module()(torch.ones(1, 12, dtype=torch.long))",
    ),
    "ONNX Runtime": (
        "numpy",
        "import onnxruntime\n"
        "session = onnxruntime.InferenceSession('model.onnx')\n"
        "session.run(None, {'x': numpy.ones((1, 12), 'int64')})",
    ),
}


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


def build_loop() -> None:
    start = cpu_seconds()
    npugraph_backend.npugraphify(lambda a: [a[0] + 1], options={"strict": True})([torch.ones(1)])
    print(cpu_seconds() - start)


def _in_new_process(code: str, *arguments: str, empty_cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
        env = {empty_cache: folder, "TORCHINDUCTOR_COMPILE_THREADS": "1", "TMPDIR": folder}
        setup = f"import sys; from {__name__} import *; "
        used = measure(sys.executable, "-c", setup + code, *arguments, env=env)
        return float(used.output.split()[-1])


def first_result(name: str, args: argparse.Namespace) -> None:
    ours, theirs = (
        _in_new_process(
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


def first_build(args: argparse.Namespace) -> None:
    cost = _in_new_process("build_loop()", empty_cache="NPUGRAPH_CACHE_DIR")
    print(f"one-off build of the C++ loop: {cost:.0f} CPU-s")


def from_file(args: argparse.Namespace) -> None:
    model, example = build("minilm12", "cpu")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.export.save(torch.export.export(model, (example,)), folder / "model.pt2")
        (folder / "model.onnx").write_bytes(peers.to_onnx(model, example, input_names=["x"]))
        for title, (arrays, run) in _STARTS.items():
            code = _FROM_FILE.format(arrays=arrays, run=run)
            runs = [measure(sys.executable, "-c", code, cwd=folder) for _ in range(5)]
            columns = zip(*(map(float, one.output.split()[-2:]) for one in runs), strict=True)
            imported, total = map(statistics.median, columns)
            print(
                f"MiniLM from a file, {title}: {total:.2f} CPU-s, {imported:.2f} to import {arrays}"
            )
