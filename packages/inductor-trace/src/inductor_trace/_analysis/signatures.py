"""What makes two graphs the same: not their names, nor the numbers of their lines and devices."""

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


def wiring(graph: Graph) -> dict[str, int]:
    """For each node, a number that stands for it and all that it is computed from."""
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
    """The same for a Python wrapper and a C++ one, and wherever in the graph it stands."""
    return library_operator(name) or unnumbered(name)


def signature(graph: Graph) -> int:
    """Equal for equal graphs, within one process."""
    kernels = tuple(kernel(call.kernel) for call in graph.calls)
    return hash((graph.kind, graph.failed, kernels, tuple(sorted(wiring(graph).values()))))


def message(text: str) -> str:
    """A message of torch's, less the addresses, paths and line numbers in it."""
    return _VOLATILE.sub("_", text[:2000])


def value(text: str) -> str:
    """A setting's value, the same whether torch wrote it as Python or as JSON."""
    text = re.sub(r"0x[0-9a-f]+|['\" ]|,(?=\))", "", text)
    if text.startswith("{"):
        return ",".join(sorted(text.strip("{}").split(",")))
    return text.replace("(", "[").replace(")", "]")
