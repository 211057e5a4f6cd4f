"""Which floats may stay symbols, so that blocks that differ in them share code.

Dynamo passes a float that has varied to the graph as a tensor. Where an operator needs a plain
number, the compiler fixes its value after all, and its caches then return that code for other
values too. Only arithmetic with a tensor never does, so other floats are constants from the start.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._dynamo import config
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

_ARITHMETIC = {"add", "sub", "mul", "truediv", "div", "iadd", "isub", "imul", "itruediv"}


def keep_or_restart(graph: fx.Graph) -> set[str]:
    """The names of the floats that the graph takes. If one is unsafe, Dynamo traces without any."""
    found = set()
    for node in () if config.specialize_float else graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        if argument and argument.pass_arg_as_tensor and not argument.is_tensor:
            if not all(item.target == "item" and _stays_symbolic(item) for item in node.users):
                config.specialize_float = True  # The frame's own patch of it undoes this.
                raise TensorifyScalarRestartAnalysis
            found.add(argument.source.name)
    return found


def _stays_symbolic(number: fx.Node) -> bool:
    value = number.meta.get("example_value")
    if not isinstance(value, torch.SymFloat) or value.node.expr.is_number or not number.users:
        return False
    return all(map(_is_arithmetic, number.users))


def _is_arithmetic(node: Any) -> bool:
    is_own = getattr(node.target, "__module__", "torch") in ("_operator", "torch")
    name = getattr(node.target, "__name__", node.target)
    if not is_own or name not in _ARITHMETIC or node.kwargs or len(node.args) != 2:
        return False
    values = [a.meta.get("example_value") if isinstance(a, fx.Node) else a for a in node.args]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if tensors:
        return all(tensor.is_floating_point() for tensor in tensors)
    return all(type(v) in (int, float, torch.SymFloat) for v in values) and _stays_symbolic(node)
