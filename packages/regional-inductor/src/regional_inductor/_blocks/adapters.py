"""The names of the PEFT adapters in a block. Code for one name can be given another."""

from __future__ import annotations

from typing import Any

from torch import nn


def adapter_names(block: Any) -> tuple[str, ...]:
    """The active ones first, since those are the ones that compiled code reads."""
    layers: list[Any] = [
        part
        for part in (block.modules() if isinstance(block, nn.Module) else ())
        if type(part).__module__.startswith("peft.") and hasattr(part, "adapter_layer_names")
    ]
    names = [name for layer in layers for name in layer.active_adapters]
    for layer in layers:
        for holder in layer.adapter_layer_names:
            names += getattr(layer, holder, ())
    return tuple(dict.fromkeys(name for name in names if type(name) is str))
