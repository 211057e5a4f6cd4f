"""Checks that eager makes on values, and that tracing would leave out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch.basics import assert_in_graph, is_all_true


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors torch's own is a comparison, which gives zeros for a class out of range."""
    if not (isinstance(num_classes, int) and num_classes == -1):
        valid = (tensor >= 0) & (tensor < num_classes)
        assert_in_graph(valid.all(), "one_hot: class values must be from 0 to num_classes - 1")
    return nn.functional.one_hot(tensor, num_classes)


CHECKED: dict[Any, Any] = {nn.functional.one_hot: one_hot, torch.ops.aten.one_hot.default: one_hot}


def _is_all_true(valid: Tensor) -> bool:
    assert_in_graph(valid.all(), "a distribution has a parameter or value outside its range")
    return True


# Distributions branch on this, only to raise.
CHECKED_IN_CAPTURE: dict[Any, Any] = {**CHECKED, is_all_true: _is_all_true}


def add_checks(module: fx.GraphModule) -> None:
    """To one of Dynamo's graphs."""
    for plain, checked in CHECKED.items():
        for node in module.graph.find_nodes(op="call_function", target=plain):
            node.target = checked
            module.recompile()
