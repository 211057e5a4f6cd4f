"""One shape, once everything is compiled or recorded."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import npugraph_backend

from .._timing import race
from . import peers
from .models import build


@torch.no_grad()
def inference(name: str, args: argparse.Namespace) -> dict[str, float]:
    model, example = build(name, args.device)
    found = peers.compiled(model, args.device, args.inductor)
    found["capture"] = npugraph_backend.capture(model, example)
    if args.device == "cpu":
        for option, value in (("cpu_exact", True), ("cpu_native", False)):
            captured = npugraph_backend.capture(model, example, options={option: value})
            found[f"capture({option}={value})"] = captured
    found |= peers.scripted(model, example)
    calls: dict[str, Callable[[], Any]] = {n: partial(f, example) for n, f in found.items()}
    if args.device == "cpu":
        calls |= peers.runtimes(model, example)
    if args.inductor:
        calls["frozen AOTInductor"] = peers.frozen_aot_inductor(model, example)
    return race(f"inference, {name}", calls, args.device)


class _Trainer:
    def __init__(self, model: nn.Module, backend: str | None = None) -> None:
        model = copy.deepcopy(model)
        self.optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
        self.forward: Any = torch.compile(model, backend=backend) if backend else model

    def step(self, example: Tensor, target: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.forward(example), target)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def training(name: str, args: argparse.Namespace) -> None:
    """Forward, loss, backward and fused Adam. Dropout is off."""
    model, example = build(name, args.device)
    batch = example, torch.randn_like(model(example))
    torch.compiler.reset()
    steps: dict[str, Any] = {
        "eager": _Trainer(model).step,
        "capture_step": npugraph_backend.capture_step(_Trainer(model).step, *batch),
    }
    backends = ["npugraph", *["inductor"] * args.inductor, *["cudagraphs"] * example.is_cuda]
    steps |= {backend: _Trainer(model, backend).step for backend in backends}
    if args.inductor:
        steps["inductor, the whole step"] = torch.compile(_Trainer(model).step)
    race(f"training, {name}", {n: partial(f, *batch) for n, f in steps.items()}, args.device)


@torch.no_grad()
def large(args: argparse.Namespace) -> None:
    model, example = build("distilgpt2", args.device)
    found = peers.compiled(model, args.device, inductor=False)
    found["capture"] = npugraph_backend.capture(model, example)
    race("distilgpt2", {n: partial(f, example) for n, f in found.items()}, args.device)
