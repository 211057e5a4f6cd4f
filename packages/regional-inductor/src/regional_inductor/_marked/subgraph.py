"""Cuts runs of consecutive nodes out of a graph, and tells which runs are the same computation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from .._torch import graphs


class Subgraph:
    """Consecutive nodes. Since nothing lies between them, one call can take their place."""

    def __init__(self, owner: fx.GraphModule, nodes: Sequence[fx.Node]) -> None:
        self.owner = owner
        self.nodes = list(nodes)
        self._inside = set(nodes)

    @property
    def inputs(self) -> list[fx.Node]:
        """Values from outside, in the order of their first use."""
        used = (source for node in self.nodes for source in node.all_input_nodes)
        outside = (source for source in used if source not in self._inside)
        return [source for source in dict.fromkeys(outside) if not self._is_subgraph(source)]

    def used_outside(self) -> set[int]:
        return {i for i, node in enumerate(self.nodes) if not self._inside.issuperset(node.users)}

    def key(self) -> Hashable:
        """Equal for pieces that compute the same from inputs of the same kind."""
        inputs = self.inputs
        kinds = tuple(graphs.static_shape(node) for node in inputs)
        return kinds, _nodes_key(self.owner, [*inputs, *self.nodes], len(inputs))

    def extract(self, outputs: Sequence[int]) -> fx.GraphModule:
        graph = fx.Graph()
        root = torch.nn.Module()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.get_attr(attach(node))
            return copies[node]

        def attach(node: fx.Node) -> str:
            body = graphs.detached_copy(graphs.attribute(self.owner, node))
            return graphs.attach(root, "subgraph", body)

        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copy_of)
            target = attach(node) if node.op == "call_module" else node.target
            copies[node] = graph.create_node(node.op, target, args, kwargs)
            copies[node].meta = graphs.source_meta(node)
        graph.output(tuple(copies[self.nodes[i]] for i in outputs))
        return fx.GraphModule(root, graph)

    def replace(self, module_name: str, outputs: Sequence[int]) -> None:
        """Put a call of the owner's submodule in the place of the nodes."""
        graph = self.owner.graph
        with graph.inserting_before(self.nodes[-1].next):
            call = graph.call_module(module_name, tuple(self.inputs))
            for position, index in enumerate(outputs):
                node = self.nodes[index]
                if not self._inside.issuperset(node.users):
                    result = graph.call_function(operator.getitem, (call, position))
                    result.meta = {"val": graphs.example_value(node)}
                    node.replace_all_uses_with(result, lambda user: user not in self._inside)
        for node in reversed(self.nodes):
            graph.erase_node(node)

    def _is_subgraph(self, node: fx.Node) -> bool:
        return graphs.subgraph_of(self.owner, node) is not None


def unpack_sequences(graph: fx.Graph, side: Callable[[fx.Node], Hashable]) -> set[fx.Node]:
    """Make a tuple or size that would cross between sides cross as its items.

    Returns the nodes that pick items from a node which is a side of its own.
    """
    loose = set()
    for node in list(graph.nodes):
        value = graphs.example_value(node)
        users = [user for user in node.users if side(user) != side(node)]
        if not isinstance(value, tuple | list) or not users:
            continue
        with graph.inserting_before(node.next):
            items = [graph.call_function(operator.getitem, (node, i)) for i in range(len(value))]
        for item, example in zip(items, value, strict=True):
            item.meta = {"custom": node.meta.get("custom", {}), "val": example}
        if side(node) is node:
            loose.update(items)
        for user in users:
            if user.target is operator.getitem and isinstance(user.args[1], int):
                user.replace_all_uses_with(items[user.args[1]])
                graph.erase_node(user)
            else:
                _substitute(user, node, tuple(items))
    return loose


def _substitute(user: fx.Node, old: fx.Node, new: Any) -> None:
    user.args = fx.map_arg(user.args, lambda arg: new if arg is old else arg)
    user.kwargs = fx.map_arg(user.kwargs, lambda arg: new if arg is old else arg)


def _nodes_key(owner: fx.GraphModule, nodes: Sequence[fx.Node], inputs: int) -> Hashable:
    numbers = {node: number for number, node in enumerate(nodes)}

    def describe(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return numbers[value] if value in numbers else held(value)
        if isinstance(value, slice):
            return "slice", describe((value.start, value.stop, value.step))
        if isinstance(value, dict):
            return "dict", describe(list(value.items()))
        if isinstance(value, tuple | list):
            return type(value), *map(describe, value)
        # Text tells 1 from 1.0 and 0.0 from -0.0, which compare equal.
        if isinstance(value, int | float | complex):
            return repr(value)
        return type(value), value if isinstance(value, Hashable) else id(value)

    def held(node: fx.Node) -> Hashable:
        value = graphs.attribute(owner, node)
        if not isinstance(value, fx.GraphModule):
            return "object", id(value)
        return graphs.checkpoint_context(value), _nodes_key(value, list(value.graph.nodes), 0)

    def target(node: fx.Node) -> Hashable:
        if node.op in ("get_attr", "call_module"):
            return held(node)
        return None if node.op == "placeholder" else describe(node.target)

    return tuple(
        (node.op, target(node), describe(node.args), describe(node.kwargs))
        for node in nodes[inputs:]
    )
