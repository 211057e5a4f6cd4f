"""Usage: train.py DEVICE BACKEND [faulty]. The user's script, for the tools that watch one."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn


def wrong_relu(module: torch.fx.GraphModule, inputs: Any) -> Any:
    for node in module.graph.nodes:
        if "relu" in str(node.target):
            node.op, node.target, node.args, node.kwargs = "call_method", "abs", node.args[:1], {}
    module.recompile()
    return module.forward


def main(device: str, backend: str, faulty: str = "") -> None:
    settings: dict[str, Any] = {"backend": backend}
    if faulty and backend == "inductor":
        language = "cpp" if device == "cpu" else "triton"
        settings["options"] = {f"{language}.inject_relu_bug_TESTING_ONLY": "accuracy"}
    elif faulty:
        settings["backend"] = wrong_relu
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1)).to(device)
    step = torch.compile(model, **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        step(torch.randn(8, 16, device=device)).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
