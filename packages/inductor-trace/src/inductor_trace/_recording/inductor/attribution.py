"""Which FX nodes a scheduler node really computes, and how much of its work each one is.

Inductor's own `origins` are too broad. They pass through views of finished buffers, so a kernel
also lists much of what the kernels before it computed.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ..._parsing.operators import ARITHMETIC, WEIGHTS


def weight_of(node: fx.Node) -> float:
    """A node's cost for each element, relative to an addition. A view costs nothing."""
    target = node.target
    if target is operator.getitem or isinstance(node.meta.get("val"), torch.SymInt | int):
        return 0.0
    if not isinstance(target, torch._ops.OpOverload):
        return ARITHMETIC
    return WEIGHTS.get(target.overloadpacket.__name__, 0.0 if target.is_view else ARITHMETIC)


class Attribution:
    """Ask about one scheduler's nodes in their order, since readers depend on writers."""

    def __init__(self, lowered: Mapping[fx.Node, Any], real_names: Mapping[str, str]) -> None:
        """`lowered` has each node's IR value; `real_names` maps a mutation to what it mutates."""
        self._lowered, self._real_names = lowered, real_names
        self._buffers: dict[fx.Node, str | None] = {}
        self._finishes: dict[fx.Node, set[str]] = defaultdict(set)
        self._order: dict[fx.Node, int] = {}

    def weights(self, leaf: Any) -> dict[fx.Node, float]:
        """The nodes that `leaf` computes, with shares that add up to 1."""
        origins = [n for n in leaf.node.get_origins() if n.op != "output"]
        work = sorted((n for n in origins if n.op == "call_function"), key=self._position)
        if leaf.is_extern() or leaf.is_template():
            own: Any = getattr(leaf.node, "fx_node", None)
            ends = nodes = [own] if own in work else work[-1:]
        else:
            # A library call also stands among the origins of the kernel that makes its input.
            generated = [node for node in work if not self._is_library_call(node)]
            work = generated if any(map(weight_of, generated)) else work
            members = set(work)
            ends = [node for node in work if members.isdisjoint(node.users)]
            nodes = self._inlined(leaf, work, ends)
        for end in ends:
            self._finishes[end].update(leaf.get_buffer_names())
        weights = {node: weight_of(node) for node in nodes}
        if not (total := sum(weights.values())):
            # A plain copy, made because a view or an input is needed in another layout.
            ends = ends or origins[:1]
            return {node: 1 / len(ends) for node in ends}
        return {node: weight / total for node, weight in weights.items()}

    def _inlined(self, leaf: Any, work: list[fx.Node], ends: list[fx.Node]) -> list[fx.Node]:
        """Walk back from the last nodes, and stop at values that `leaf` loads from memory."""
        reads = {dep.name for dep in leaf.read_writes.reads if type(dep).__name__ != "WeakDep"}
        reads |= {self._real_names.get(name, name) for name in reads}

        def loaded(node: fx.Node) -> bool:
            return self._buffer(node) in reads or not reads.isdisjoint(self._finishes.get(node, ()))

        # A node can be part of `leaf` only if it is fed by what `leaf` reads, or by no tensor.
        fed: set[fx.Node] = set()

        def feeds(node: fx.Node) -> bool:
            # One result of several, such as a variance, may have no buffer and be no origin.
            is_part = node.target is operator.getitem and self._buffer(node) is None
            return node in fed or loaded(node) or (is_part and feeds(node.all_input_nodes[0]))

        for node in work:
            tensors = [n for n in node.all_input_nodes if _holds_tensors(n)]
            if not loaded(node) and (not tensors or any(map(feeds, tensors))):
                fed.add(node)
        # What a scatter writes into was made by an earlier loop.
        if type(getattr(leaf.node, "data", None)).__name__ == "Scatter":
            fed -= {end.args[0] for end in ends if end.args[0] not in end.args[1:]}  # type: ignore[misc]
        reached = set(ends)
        for node in reversed(work):
            if node in reached:
                reached.update(n for n in node.all_input_nodes if n in fed)
        return [node for node in work if node in reached]

    def _is_library_call(self, node: fx.Node) -> bool:
        from torch._inductor import ir

        values = self._lowered.get(node)
        for value in values if isinstance(values, list | tuple) else [values]:
            while isinstance(value, ir.MutableBox):
                value = value.data
            while isinstance(value, ir.MultiOutput):
                value = value.inputs[0]
            if isinstance(value, ir.ExternKernel) and value.fx_node is node:
                return True
        return False

    def _buffer(self, node: fx.Node) -> str | None:
        """The buffer that the node's value is, or is a view of."""
        from torch._inductor import ir

        if node not in self._buffers:
            value = self._lowered.get(node)
            while isinstance(value, ir.MutableBox | ir.BaseView):
                value = value.data
            self._buffers[node] = value.name if isinstance(value, ir.Buffer) else None
        return self._buffers[node]

    def _position(self, node: fx.Node) -> int:
        if node not in self._order:
            self._order.update((n, index) for index, n in enumerate(node.graph.nodes))
        return self._order.get(node, -1)


def _holds_tensors(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
