"""Replaces the marked nodes of a graph, and of the graphs inside it, with calls of `Region`s."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import fx

from .._torch import graphs, nested_regions
from .._warning import warn
from . import control_flow
from .mark import Mark, label_of, mark_of
from .region import Region
from .settings import Settings
from .subgraph import Subgraph, unpack_sequences

# A region lives as long as a graph calls it, and any graph with the same piece shares it.
_regions: weakref.WeakValueDictionary[Hashable, Region] = weakref.WeakValueDictionary()


class Rewriter:
    """One rewrite of a graph and its subgraphs.

    Args:
        adjust: Gives the settings to use, from those of a mark.
        default: The settings for a region of torch's that has none; None leaves it as traced.
    """

    def __init__(self, adjust: Callable[[Settings], Settings], default: Settings | None) -> None:
        self._adjust = adjust
        self._default = default
        self._bodies: dict[Hashable, fx.GraphModule] = {}

    def rewrite(self, graph: fx.GraphModule, enclosing: Mark | None = None) -> None:
        """Change `graph` in place. Its nodes without a mark of their own belong to `enclosing`."""
        _drop_unused_sizes(graph.graph)
        apart = {node for node in graph.graph.nodes if self._stands_apart(graph, node, enclosing)}
        # A `with` block cannot span pieces, so in a call that is cut up its halves stay outside.
        runs = list(_runs(graph, apart))
        labels = [label for label, _ in runs]
        for label, nodes in runs:
            if labels.count(label) > 1 or any(label_of(node) == label for node in apart):
                apart.update(filter(graphs.changes_state, nodes))
        for node in list(graph.graph.nodes):
            if node in apart and _subgraphs(graph, node):
                apart.add(self._open(graph, node, _mark_at(node, enclosing)))

        apart |= unpack_sequences(graph.graph, _side_finder(apart))
        pieces = []
        for _, nodes in _runs(graph, apart):
            mark = _mark_at(nodes[0], enclosing)
            if mark and any(map(_makes_tensor, nodes)):
                settings = self._adjust(mark.settings)
                if settings != Settings(None, None):
                    pieces.append((Subgraph(graph, nodes), mark.name, settings))
        _replace_pieces(graph, pieces)
        for node in graph.graph.find_nodes(op="get_attr"):
            if not node.users:
                graph.graph.erase_node(node)
        graph.recompile()

    def _stands_apart(self, graph: fx.GraphModule, node: fx.Node, enclosing: Mark | None) -> bool:
        """Whether the node must stay outside every piece, so that its subgraphs can be opened."""
        name = graphs.operator_name(node)
        if name == "tag_activation_checkpoint" and not _mark_at(node, enclosing):
            # Left uncompiled, torch's operator recomputes with other random numbers.
            return True
        if not _holds_regions(graph, node):
            return False
        if name in control_flow.REPLACEMENTS or name in control_flow.TRANSPARENT:
            return True
        warn(f"a region inside {name} is not compiled on its own; mark the code around {name}")
        return False

    def _open(self, graph: fx.GraphModule, node: fx.Node, enclosing: Mark | None) -> fx.Node:
        """Rewrite the node's subgraphs, and return the node that now calls them."""
        subgraphs = _subgraphs(graph, node)
        if _is_nested_region(node):
            [(holder, body)] = subgraphs.items()
            if compilers := nested_regions.compilers_of(node, body):
                enclosing = Mark(str(holder.target), Settings(*compilers))
            elif enclosing is None and self._default:
                enclosing = Mark(str(holder.target), self._default)
        bodies = [self._rewritten(body, enclosing) for body in subgraphs.values()]
        replacement = control_flow.REPLACEMENTS.get(graphs.operator_name(node))
        with graph.graph.inserting_before(node):
            if replacement is None:
                for holder, body in zip(subgraphs, bodies, strict=True):
                    node.replace_input_with(
                        holder, graph.graph.get_attr(graphs.attach(graph, "regional", body))
                    )
                return node
            args = tuple(a for a in node.args if not (isinstance(a, fx.Node) and a in subgraphs))
            call = graph.graph.call_module(
                graphs.attach(graph, "regional", replacement(*bodies)), args, node.kwargs
            )
        call.meta = node.meta
        node.replace_all_uses_with(call)
        graph.graph.erase_node(node)
        return call

    def _rewritten(self, body: fx.GraphModule, enclosing: Mark | None) -> fx.GraphModule:
        key = body, enclosing and enclosing.settings
        if key not in self._bodies:
            self._bodies[key] = copy.deepcopy(body)
            self.rewrite(self._bodies[key], enclosing)
        return self._bodies[key]


def _replace_pieces(graph: fx.GraphModule, pieces: list[tuple[Subgraph, str, Settings]]) -> None:
    keys = [(piece.key(), settings) for piece, _, settings in pieces]
    needed = [piece.used_outside() for piece, _, _ in pieces]
    # Calls that use different results of one region still share its code. A result with a gradient
    # is the exception: returning it unused would turn gradients that are None into zeros.
    harmless: dict[Hashable, set[int]] = {}
    for key, (piece, _, _), indices in zip(keys, pieces, needed, strict=True):
        harmless.setdefault(key, set()).update(i for i in indices if not _has_grad(piece.nodes[i]))
    for key, (piece, name, settings), indices in zip(keys, pieces, needed, strict=True):
        extra = {i for i in harmless[key] if not _has_grad(piece.nodes[i])}
        outputs = tuple(sorted(indices | extra))
        region = _regions.get((key, outputs))
        if region is None:
            shapes = [graphs.static_shape(node) for node in piece.inputs]
            region = _regions[key, outputs] = Region(name, piece.extract(outputs), settings, shapes)
        piece.replace(graphs.attach(graph, "regional", region), outputs)


def _drop_unused_sizes(graph: fx.Graph) -> None:
    """Dynamo leaves such arithmetic in some calls of a function, which would tell them apart."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            values = map(graphs.example_value, (node, *node.all_input_nodes))
            if all(isinstance(value, torch.SymInt) for value in values):
                graph.erase_node(node)


def _side_finder(apart: set[fx.Node]) -> Callable[[fx.Node], Hashable]:
    return lambda node: node if node in apart or node.op == "output" else label_of(node)


def _runs(graph: fx.GraphModule, apart: set[fx.Node]) -> Iterator[tuple[Any, list[fx.Node]]]:
    """Consecutive nodes with one label. Inputs and constants neither join nor end a run."""
    computed = (
        node
        for node in graph.graph.nodes
        if node.op not in ("placeholder", "get_attr") and not graphs.is_float_input(node)
    )
    for side, nodes in itertools.groupby(computed, _side_finder(apart)):
        if not isinstance(side, fx.Node):
            yield side, list(nodes)


def _mark_at(node: fx.Node, enclosing: Mark | None) -> Mark | None:
    label = label_of(node)
    return mark_of(label) if label else enclosing


def _subgraphs(graph: fx.GraphModule, node: fx.Node) -> dict[fx.Node, fx.GraphModule]:
    found = ((source, graphs.subgraph_of(graph, source)) for source in node.all_input_nodes)
    return {source: body for source, body in found if body is not None}


def _is_nested_region(node: fx.Node) -> bool:
    """One that mutates its inputs is the first argument of `auto_functionalized_v2`."""
    invoke: Any = torch.ops.higher_order.invoke_subgraph
    return node.target is invoke or (bool(node.args) and node.args[0] is invoke)


def _holds_regions(graph: fx.GraphModule, node: fx.Node) -> bool:
    return _is_nested_region(node) or any(
        label_of(inner) not in (None, label_of(node)) or _holds_regions(body, inner)
        for body in _subgraphs(graph, node).values()
        for inner in body.graph.nodes
    )


def _makes_tensor(node: fx.Node) -> bool:
    return not isinstance(graphs.example_value(node), int | torch.SymInt | torch.Size)


def _has_grad(node: fx.Node) -> bool:
    return bool(getattr(graphs.example_value(node), "requires_grad", False))
