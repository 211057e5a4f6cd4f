"""Lets a convolution do the batch norm and the clamp that follow it, as it writes its result."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import TypeGuard

from .tape import Call, Kernel, buffers_in

_NO_LIMITS = [-math.inf, math.inf]


def fused(calls: list[Call | Kernel], escaping: set[int]) -> list[Call | Kernel]:
    """Only neighbours are joined, so nothing can change an operand between the two."""
    if not any(map(_can_take_more, calls)):
        return calls
    uses = Counter(index for call in calls for index in set(call.buffers))
    uses.update(escaping)
    kept: list[Call | Kernel] = []
    for call in calls:
        if kept and (both := _joined(kept[-1], call, uses)):
            kept[-1] = both
        else:
            kept.append(call)
    return kept


def _can_take_more(call: Call | Kernel) -> TypeGuard[Kernel]:
    return (
        isinstance(call, Kernel)
        and call.kernel in ("convolution", "batch_norm")
        and call.floats[1:] == _NO_LIMITS
    )


def _joined(first: Call | Kernel, second: Call | Kernel, uses: Counter[int]) -> Kernel | None:
    if not _can_take_more(first) or not isinstance(second, Kernel):
        return None
    if second.kernel not in ("batch_norm", "clamp"):
        return None
    between, (result, source, *rest) = first.operands[0], second.operands
    if not between or not result or source != between:
        return None
    if result != between and (uses[between.buffer] > 2 or not result.is_contiguous):
        return None
    if second.kernel == "clamp":
        floats = [first.floats[0], *second.floats]
        return replace(first, operands=[result, *first.operands[1:]], floats=floats)
    statistics, empty = rest[:4], rest[4:]
    if (
        first.kernel != "convolution"
        or any(first.operands[4:])
        or between.buffer in buffers_in(statistics)
        or any(uses[index] > 1 for index in buffers_in(empty))
    ):
        return None
    operands = [result, *first.operands[1:4], *statistics]
    return replace(first, operands=operands, floats=second.floats)
