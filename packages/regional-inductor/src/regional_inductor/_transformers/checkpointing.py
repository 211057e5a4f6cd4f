"""Keeps transformers' activation checkpoint around a block's compiled code, and out of it.

Newer transformers start the checkpoint inside `forward`. Traced there, it would refuse the side
effects that its own layers have, and the whole block would run eager.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .stand_in import StandIn


def starts_checkpoint(function: Callable[..., Any], block: Any) -> bool:
    """Whether `function(block, ...)` would call the block's checkpoint function."""
    code = getattr(function, "__code__", None) if torch.is_grad_enabled() else None
    if code is None or code.co_name != "forward_with_checkpointing":
        return False
    return bool(block.gradient_checkpointing and block.training)


def run_checkpointed(
    run: Callable[..., Any],
    function: Callable[..., Any],
    block: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function`, which checkpoints `run(inner forward, block, args, kwargs)`."""
    checkpoint = block.__dict__["_gradient_checkpointing_func"]

    def redirect(inner: partial[Any], *inputs: Any) -> Any:
        return checkpoint(lambda *again: run(inner.func, block, again, {**inner.keywords}), *inputs)

    stand_in = StandIn(block, {"_gradient_checkpointing_func": redirect})
    return function(stand_in.copy, *args, **kwargs)
