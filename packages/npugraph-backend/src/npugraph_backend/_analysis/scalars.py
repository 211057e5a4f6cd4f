"""Python floats, which Dynamo passes as 0-d CPU tensors when it takes them for dynamic.

Most never change, such as a norm's epsilon. A recording can then hold their values, as it would
have held the floats.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor, fx

from .._torch.basics import Operator
from .operators import base_name, is_random
from .piece import operator_of, written_nodes

# Their kernels take a CPU scalar by value. Others would copy it to the device, which syncs.
_BY_VALUE = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"}


def takes_by_value(op: Operator) -> bool:
    return op.namespace == "aten" and base_name(op) in _BY_VALUE


def is_host_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and not value.dim()


def float_inputs(graph: fx.Graph) -> list[fx.Node]:
    written = written_nodes(graph.nodes)
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if is_host_scalar(value := node.meta.get("val"))
        and value.is_floating_point()
        and node not in written
    ]


def computed_from(graph: fx.Graph, floats: Collection[fx.Node]) -> set[fx.Node]:
    """`floats`, and the scalars that depend on nothing else."""
    if not floats:
        return set()
    found, written = set(floats), written_nodes(graph.nodes)
    for node in graph.nodes:
        op, sources = operator_of(node), node.all_input_nodes
        if op is None or op.namespace not in ("aten", "prims") or is_random(op) or node in written:
            continue
        if sources and found.issuperset(sources) and is_host_scalar(node.meta.get("val")):
            found.add(node)
    return found
