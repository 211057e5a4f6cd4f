"""Describe one round of Inductor's autotuning, on any device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..._format.model import Autotuning, Choice, Layout


def describe_round(op: str, inputs: Sequence[Any], timings: Mapping[Any, float]) -> Autotuning:
    """`timings` is in milliseconds, and infinite for a choice that failed."""
    choices = tuple(
        Choice(
            name=str(choice.name),
            description=str(getattr(choice, "description", "") or type(choice).__name__),
            time_us=milliseconds * 1e3 if math.isfinite(milliseconds) else None,
        )
        for choice, milliseconds in sorted(timings.items(), key=lambda item: item[1])
    )
    return Autotuning(op, tuple(_layout(n) for n in inputs if n.has_tensor_output()), choices)


def _layout(node: Any) -> Layout:
    stride = node.maybe_get_stride()
    return Layout(
        dtype=str(node.get_dtype()).removeprefix("torch."),
        device=str(node.get_device()),
        size=tuple(map(str, node.get_size())),
        stride=None if stride is None else tuple(map(str, stride)),
    )
