"""Python floats, which Dynamo passes as 0-d CPU tensors when it takes them for dynamic.

Most never change, such as a norm's epsilon. A recording can then hold their values, as it would
have held the floats.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from .._torch.basics import Operator, schema_of
from .operators import base_name, is_random
from .piece import operator_of

# Their kernels take a CPU scalar by value. Others would copy it to the device, which syncs.
_BY_VALUE = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"}


def takes_by_value(op: Operator) -> bool:
    return op.namespace == "aten" and base_name(op) in _BY_VALUE


def is_host_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and not value.dim()


def float_inputs(graph: fx.Graph) -> list[fx.Node]:
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if is_host_scalar(value := node.meta.get("val"))
        and value.is_floating_point()
        and not any(user.target is torch.ops.aten.copy_.default for user in node.users)
    ]


def computed_from(graph: fx.Graph, floats: Collection[fx.Node]) -> set[fx.Node]:
    """`floats`, and the scalars that depend on nothing else."""
    found = set(floats)
    for node in graph.nodes:
        op, sources = operator_of(node), node.all_input_nodes
        pure = op is not None and not is_random(op) and not schema_of(op).is_mutable
        own = op is not None and op.namespace in ("aten", "prims")
        if pure and own and sources and found.issuperset(sources):
            found.update([node] if is_host_scalar(node.meta.get("val")) else [])
    return found
