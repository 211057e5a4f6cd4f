"""Where fused attention keeps its random seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .basics import Operator

aten = torch.ops.aten
# Memory-efficient attention has its dropout's seed and offset on the device during a capture, and
# on the host otherwise. Its backward crashes on a seed that is in the other place.
_SEEDS_RETURNED_AT = {
    aten._scaled_dot_product_efficient_attention.default: 2,
    aten._efficient_attention_forward.default: 2,
}
_TAKES_SEEDS = {
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._efficient_attention_backward.default,
}


def with_seeds_on_device(
    op: Operator, is_capturing: Callable[[], bool]
) -> Callable[..., Any] | None:
    """If `op` is such attention, a form of it whose seeds are always on the device."""

    def attention(*args: Any, **kwargs: Any) -> Any:
        results, at = list(op(*args, **kwargs)), _SEEDS_RETURNED_AT[op]
        results[at : at + 2] = [seed.to(results[0].device) for seed in results[at : at + 2]]
        return tuple(results)

    def attention_backward(*args: Any, **kwargs: Any) -> Any:
        names = (formal.name for formal in op._schema.arguments)
        named = dict(zip(names, args, strict=False), **kwargs)
        if named["dropout_p"] and not is_capturing():
            named |= {name: named[name].cpu() for name in ("philox_seed", "philox_offset")}
        return op(**named)

    if op in _SEEDS_RETURNED_AT:
        return attention
    return attention_backward if op in _TAKES_SEEDS else None
