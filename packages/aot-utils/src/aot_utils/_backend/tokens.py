"""Effects as plain calls, in the order of the graph."""

from __future__ import annotations

import operator

import torch
from torch import fx

from .. import _graphs
from .._torch import basics
from ..effects import is_with_effects, unlift_tokens

_WITH_EFFECTS = torch.ops.higher_order.with_effects
_INVOKE = torch.ops.higher_order.invoke_subgraph


def without_token(node: fx.Node) -> fx.Node:
    """For an effect, a detached node that looks like the plain call."""
    if node.target is not _WITH_EFFECTS:
        return node
    graph = fx.Graph()

    def stand_in(source: fx.Node) -> fx.Node:
        made = graph.placeholder(source.name)
        made.meta = source.meta
        return made

    args, kwargs = fx.node.map_arg((node.args[2:], node.kwargs), stand_in)
    plain = graph.create_node("call_function", node.args[1], args, kwargs, name=node.name)  # type: ignore[arg-type]
    plain.meta = node.meta | {"val": _results(node)}
    return plain


def remove_tokens(gm: fx.GraphModule) -> None:
    """In place. A token input is then unused, and a token output is None."""
    graph = gm.graph
    effects = [node for node in graph.nodes if is_with_effects(node)]
    calls = [node for node in effects if node.target is _INVOKE]
    for subgraph in {_graphs.attribute(call.args[0]) for call in calls}:
        assert isinstance(subgraph, fx.GraphModule)
        unlift_tokens(subgraph)
        remove_tokens(subgraph)
    for node in effects:
        is_tuple, results = _returns_tuple(node), _results(node)
        if node.target is _INVOKE:
            node.args = (*node.args[:2], *node.args[3:])
        else:
            if node.args[1] is _INVOKE:
                remove_tokens(_graphs.attribute(node.args[2]))  # type: ignore[arg-type]
            node.target, node.args = node.args[1], node.args[2:]
        node.meta["val"] = results
        for item in [user for user in node.users if user.target is operator.getitem]:
            if is_tuple and item.args[1]:
                item.args = node, item.args[1] - 1
            else:
                _replace(item, node if item.args[1] else None)
    for node in reversed(graph.nodes):
        if node.target in (
            torch.ops.prims._sink_tokens.default,
            torch.ops.prims._make_token.default,
        ):
            _replace(node, None)
    gm.recompile()


def _returns_tuple(node: fx.Node) -> bool:
    op = node.target if node.target is _INVOKE else node.args[1]
    return basics.result_count(op) > 1 if isinstance(op, basics.Operator) else op is _INVOKE


def _results(node: fx.Node) -> object:
    _, *results = node.meta.get("val") or [None]
    return tuple(results) if _returns_tuple(node) else next(iter(results), None)


def _replace(node: fx.Node, new: fx.Node | None) -> None:
    for user in list(node.users):
        arguments = (user.args, user.kwargs)
        user.args, user.kwargs = fx.node.map_arg(arguments, lambda n: new if n is node else n)
    node.graph.erase_node(node)
