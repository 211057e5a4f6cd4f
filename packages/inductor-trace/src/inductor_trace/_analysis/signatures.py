"""Keys that are equal for equal graphs. Names, line numbers and device numbers are ignored."""

from __future__ import annotations

import re

from .._format.model import Graph, Node
from .._parsing.kernel_calls import library_operator, unnumbered

_VOLATILE = re.compile(
    r"0x[0-9a-f]+|\d{7,}|(?:[\w.~-]*[/\\])+[\w.-]+(?::\d+)?|(?<=line )\d+|_at_\d+"
)
_SYMBOL = re.compile(r"(?<=\W)[su]\d+")

Operator = tuple[str, str, str]


def operator(node: Node) -> Operator:
    # A symbolic size is named after the variable that it was first seen in.
    return node.op, _SYMBOL.sub("s", node.value), node.arguments


def node_hashes(graph: Graph) -> dict[str, int]:
    """For each node, a hash of it and of all that it is computed from."""
    numbers: dict[str, int] = {}
    inputs = 0
    for node in graph.nodes:
        inputs += node.op == "input"
        sources = tuple(numbers.get(name) for name in node.inputs) or (
            node.op == "input" and inputs
        )
        numbers[node.name] = hash((operator(node), sources))
    return numbers


def kernel(name: str) -> str:
    """A name that depends neither on the wrapper's language nor on the kernel's position."""
    return library_operator(name) or unnumbered(name)


def signature(graph: Graph) -> int:
    """Equal for equal graphs, within one process."""
    kernels = tuple(kernel(call.kernel) for call in graph.calls)
    return hash((graph.kind, graph.failed, kernels, tuple(sorted(node_hashes(graph).values()))))


def message(text: str) -> str:
    """A message from torch, without the addresses, paths and line numbers in it."""
    return _VOLATILE.sub("_", text[:2000])


def value(text: str) -> str:
    """A setting's value, the same whether torch wrote it as Python or as JSON."""
    text = re.sub(r"0x[0-9a-f]+|['\" ]|,(?=\))", "", text)
    if text.startswith("{"):
        return ",".join(sorted(text.strip("{}").split(",")))
    return text.replace("(", "[").replace(")", "]")
