"""The functions that a sample's script carries. They need nothing but torch."""

from __future__ import annotations

from typing import Any

import torch


def observe(f: Any, inputs: list[torch.Tensor], backward: bool) -> dict[str, Any]:
    def flat(value: Any) -> list[Any]:
        is_nested = isinstance(value, tuple | list)
        return [leaf for part in value for leaf in flat(part)] if is_nested else [value]

    torch.manual_seed(0)
    with torch.set_grad_enabled(backward):
        outputs = flat(f(*inputs))
    named = {f"input {n}": x for n, x in enumerate(inputs)}
    if isinstance(f, torch.nn.Module):
        named |= getattr(f, "_orig_mod", f).state_dict(keep_vars=True)
    seen: dict[str, Any] = {f"output {n}": y for n, y in enumerate(outputs)}
    seen |= {f"{name} after the call": x.detach().clone() for name, x in named.items()}
    ends = [y for y in outputs if getattr(y, "requires_grad", False)]
    if backward and ends:
        leaves = {f"the gradient of {name}": x for name, x in named.items() if x.requires_grad}
        steps = [(torch.arange(y.numel()) * 7 % 11 - 4.5).reshape(y.shape) / 4 for y in ends]
        incoming = [step.to(y) for step, y in zip(steps, ends, strict=True)]
        gradients = torch.autograd.grad(ends, [*leaves.values()], incoming, materialize_grads=True)
        seen |= {name: x.detach() for name, x in zip(leaves, gradients, strict=True)}
    return seen


def non_contiguous(x: torch.Tensor) -> torch.Tensor:
    dims = list(reversed(range(x.dim())))
    return torch.stack([torch.zeros_like(x).permute(dims), x.permute(dims)], -1)[..., 1].permute(
        dims
    )
