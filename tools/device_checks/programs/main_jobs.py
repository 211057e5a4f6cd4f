"""Usage: main_jobs FUNCTION DEVICE BACKEND. Each does and checks a package's main job."""

from __future__ import annotations

import copy
import subprocess
import sys
from pathlib import Path
from typing import Any

TRAIN = str(Path(__file__).with_name("train.py"))


def _command(module: str, *arguments: str, code: int = 0) -> str:
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    _require(done.returncode == code, f"{module} exited with {done.returncode}, not {code}")
    return done.stdout


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def two_forwards(device: str, backend: str, **settings: Any) -> str:
    import torch
    from torch import nn

    import regional_inductor

    eager = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))
    model = regional_inductor.compile(copy.deepcopy(eager.to(device)), backend=backend, **settings)
    for _ in range(4):
        inputs = torch.randn(2, 8, 16, device=device, requires_grad=True)
        for net in (model, eager):
            net.zero_grad()
            (net(inputs[0].clone()).square().sum() + net(inputs[1].clone()).sum()).backward()
        ours, theirs = ([weight.grad for weight in net.parameters()] for net in (model, eager))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    print(report := regional_inductor.report(model))
    (group,) = report.groups
    _require(len(group.compiles) == 1, "the blocks did not share one compile")
    _require(not group.fallback_calls, "some calls ran in eager mode")
    return "4 blocks share one compile, and have eager's gradients"


def two_forwards_with_reduce_overhead(device: str, backend: str) -> str:
    return two_forwards(device, backend, mode="reduce-overhead")


def profile_training(device: str, backend: str) -> str:
    import inductor_trace

    skip = "--skip", "graph_diagram", "--skip", "orig_fx_graph_diagram"  # They need Graphviz.
    _command("inductor_trace", "run", "--profile", *skip, "-o", "trace", TRAIN, device, backend)
    trace = inductor_trace.load("trace")
    _require(not trace.gaps, f"not collected: {trace.gaps}")
    _require(trace.compiles and trace.run_time, "the trace has no compile, or no account of time")
    if backend != "inductor":
        return "the compile and the account of time are recorded"
    calls = [call for graph in trace.graphs for call in graph.calls]
    _require(calls and all(call.time_us for call in calls), "not every kernel call has a time")
    _require(any(call.sources for call in calls), "no kernel call has a source line")
    return f"{len(calls)} kernel calls are timed"


def healthy_training(device: str, backend: str) -> str:
    said = _command("aoti_minifier", "diagnose", "-o", "out", TRAIN, device, backend)
    _require("with gradients" in said and "Not checked" not in said, "a part was not checked")
    return "no false alarm for training with dropout"


def planted_fault(device: str, backend: str) -> str:
    arguments = "diagnose", "-o", "out", TRAIN, device, backend, "faulty"
    said = _command("aoti_minifier", *arguments, code=1)
    _require("Repro, with 1 operator" in said and "relu(" in said, "the repro is not the one relu")
    _require("Workaround, verified" in said, "no workaround was verified")
    return "a wrong relu is found, minified and worked around"


if __name__ == "__main__":
    function, device, backend = sys.argv[1:]
    print(f"{globals()[function](device, backend)}, with {backend}")
