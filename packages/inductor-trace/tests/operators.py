"""A custom operator, which Inductor can only call as a fallback."""

import torch


@torch.library.custom_op("trace_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
