"""Checks that eager makes on values, and that tracing would leave out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch.basics import assert_in_graph


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors torch's own is a comparison, which gives zeros for a class out of range."""
    if not (isinstance(num_classes, int) and num_classes == -1):
        valid = (tensor >= 0) & (tensor < num_classes)
        assert_in_graph(valid.all(), "one_hot: class values must be from 0 to num_classes - 1")
    return nn.functional.one_hot(tensor, num_classes)


CHECKED: dict[Any, Any] = {nn.functional.one_hot: one_hot, torch.ops.aten.one_hot.default: one_hot}


def add_checks(module: fx.GraphModule) -> None:
    """To one of Dynamo's graphs."""
    for plain, checked in CHECKED.items():
        for node in module.graph.find_nodes(op="call_function", target=plain):
            node.target = checked
            module.recompile()
