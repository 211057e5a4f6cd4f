"""The updates of SGD, Adam and AdamW as operators that read their settings from a tensor.

torch's optimizers pass the learning rate and momentum as numbers, which a recording would freeze.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from .._torch import training

# What a scheduler may change between steps, without a new trace.
SCHEDULED = ("lr", "betas", "momentum", "dampening", "weight_decay", "eps")


def can_replace(optimizer: optim.Optimizer) -> bool:
    """Otherwise its own `step` is traced."""
    return (
        type(optimizer) in (optim.SGD, optim.Adam, optim.AdamW)
        and not training.has_step_hooks(optimizer)
        and not hasattr(optimizer, "found_inf")  # From GradScaler.
        and not any(
            group.get("differentiable")
            or any(param.is_complex() for param in group["params"])
            or any(isinstance(group.get(name), Tensor) for name in SCHEDULED[1:])
            or any(isinstance(beta, Tensor) for beta in group.get("betas", ()))
            for group in optimizer.param_groups
        )
    )


class Settings:
    """A parameter group's numbers, in a tensor that follows them."""

    def __init__(self, group: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        self.group, self.is_adam = group, "betas" in group
        self.tensor = torch.zeros(9 if self.is_adam else 4, device=device, dtype=dtype)
        self._written: list[float] | None = None

    def numbers(self) -> list[float]:
        group = self.group
        lr = 0.0 if isinstance(group["lr"], Tensor) else group["lr"]
        if not self.is_adam:
            return [lr, group["weight_decay"], group["momentum"], 1 - group["dampening"]]
        first, second = group["betas"]
        # Powers of a float32 near 1 would lose most of the bias correction's digits.
        logs = [math.log(beta) if beta else -math.inf for beta in (first, second)]
        shares = 1 - first, 1 - second
        return [lr, group["weight_decay"], first, second, *shares, *logs, group["eps"]]

    def form(self) -> tuple[Any, ...]:
        """What decides which operators run."""
        group = self.group
        lr = id(group["lr"]) if isinstance(group["lr"], Tensor) else None
        return lr, group["weight_decay"] != 0, group.get("momentum", 0) != 0

    def update(self) -> None:
        if (numbers := self.numbers()) != self._written:
            self.tensor.copy_(torch.tensor(numbers, dtype=self.tensor.dtype, device="cpu"))
            self._written = numbers


def state_of(
    optimizer: optim.Optimizer, group: dict[str, Any], param: Tensor
) -> tuple[Tensor, ...] | None:
    """None if the first step has yet to make it."""
    if "betas" in group:
        names = ["exp_avg", "exp_avg_sq", "step", *["max_exp_avg_sq"] * group["amsgrad"]]
    else:
        names = ["momentum_buffer"] * (group["momentum"] != 0)
    found = tuple(optimizer.state.get(param, {}).get(name) for name in names)
    return None if any(tensor is None for tensor in found) else found


def update(
    group: dict[str, Any],
    rows: Iterable[Sequence[Tensor]],
    settings: Tensor,
    fake: Callable[[Tensor], Tensor],
) -> None:
    """Each row has a parameter, its gradient and its state."""
    params, grads, *state = (
        [fake(tensor) for tensor in column] for column in zip(*rows, strict=True)
    )
    if isinstance(group["lr"], Tensor):
        settings = torch.cat([fake(group["lr"]).to(settings).reshape(1), settings[1:]])
    decays, maximize = group["weight_decay"] != 0, group["maximize"]
    if "betas" in group:
        averages, squares, steps, *largest = state
        decoupled = group["decoupled_weight_decay"]
        training.adam(
            *(params, grads, averages, squares, largest[0] if largest else [], steps, settings),
            *(decays and not decoupled, decays and decoupled, maximize),
        )
    else:
        momenta = state[0] if state else []
        training.sgd(params, grads, momenta, settings, decays, group["nesterov"], maximize)
