"""Give the compiler a graph whose outputs are all new, distinct values, and restore the rest.

The graph is split in two. The inner one does the work. The outer one runs in Python: it passes on
only the inputs that are used, and makes each original output from an inner one, an input or a
constant. Views among the outputs are taken there too, so they alias as in eager.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from torch import fx

from .. import _graphs
from ..calling import Boxed, make_boxed_func
from .tokens import remove_tokens
from .values import call_boxed, conforming, is_bookkeeping, is_view


def simplified(gm: fx.GraphModule, compile: Callable[[fx.GraphModule], Boxed]) -> Boxed:
    gm = _graphs.copied(gm)
    remove_tokens(gm)
    outside, results = _around_outputs(gm.graph)
    inside: set[fx.Node] = set(results)
    for node in reversed(gm.graph.nodes):
        is_plumbing = node in outside or node.op != "call_function" or is_view(node)
        if not is_plumbing or not inside.isdisjoint(node.users):
            inside.add(node)
    used = [node for node in _graphs.inputs(gm.graph) if node in inside]

    outer = fx.Graph()
    copies = {node: outer.placeholder(node.name) for node in _graphs.inputs(gm.graph)}
    if inside:
        compiled = conforming(compile(_inner(gm, inside, results)), results)
        if used == list(copies) and _graphs.outputs(gm.graph) == results:
            compiled._boxed_call = True  # type: ignore[attr-defined]
            return compiled
        call = call_boxed(outer, compiled, [copies[node] for node in used])
        for index, node in enumerate(results):
            copies[node] = outer.call_function(operator.getitem, (call, index))
    for node in gm.graph.nodes:
        if node in outside or node.op == "output":
            copies[node] = outer.node_copy(node, copies.__getitem__)
    return make_boxed_func(fx.GraphModule(gm, outer))


def _around_outputs(graph: fx.Graph) -> tuple[set[fx.Node], list[fx.Node]]:
    """The nodes that the outer graph takes over, and those whose values it needs from the inner."""
    outside: set[fx.Node] = set()
    results: dict[fx.Node, None] = {}
    pending = graph.output_node().all_input_nodes[::-1]
    while pending:
        node = pending.pop()
        if node.op == "placeholder" or node in outside:
            continue
        if node.op == "get_attr" or is_view(node) or is_bookkeeping(node):
            outside.add(node)
            pending += node.all_input_nodes[::-1]
        else:
            results[node] = None
    return outside, list(results)


def _inner(gm: fx.GraphModule, nodes: set[fx.Node], results: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in gm.graph.nodes:
        if node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return fx.GraphModule(gm, graph)
