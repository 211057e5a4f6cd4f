"""Compile the pieces of a graph that the backend supports, and run the rest in PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping

from torch import fx, nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import OperatorSupportBase

from .. import _graphs
from ..calling import Boxed, make_boxed_func
from .tokens import without_token
from .values import call_boxed, is_bookkeeping, is_view


def unsupported_nodes(gm: fx.GraphModule, supported: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """The operators that `supported` refuses. It is asked about an effect, not its wrapper."""
    return [node for node in operators(gm) if not supported(without_token(node))]


def operators(gm: fx.GraphModule) -> list[fx.Node]:
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    return [node for node in calls if node.target is not operator.getitem]


def does_work(node: fx.Node) -> bool:
    """Whether its fallback deserves a warning. Arithmetic on sizes and output views do not."""
    if is_view(node):
        return any(user.op != "output" and does_work(user) for user in node.users)
    return not is_bookkeeping(node)


def in_pieces(
    gm: fx.GraphModule, unsupported: Collection[fx.Node], compile: Callable[[fx.GraphModule], Boxed]
) -> Boxed:
    """This changes `gm` in place."""
    partitioner = CapabilityBasedPartitioner(
        gm, _Support(set(unsupported)), allows_single_node_partition=True
    )
    gm = partitioner.fuse_partitions(partitioner.propose_partitions())
    for node in gm.graph.find_nodes(op="call_module"):
        piece = gm.get_submodule(node.target)
        assert isinstance(piece, fx.GraphModule)
        output = piece.graph.output_node()
        is_single = isinstance(output.args[0], fx.Node)
        output.args = (tuple(_graphs.outputs(piece.graph)),)
        piece.recompile()
        with gm.graph.inserting_before(node):
            result = call_boxed(gm.graph, _as_function(compile(piece)), node.args)
            if is_single:
                result = gm.graph.call_function(operator.getitem, (result, 0))
        node.replace_all_uses_with(result)
        gm.graph.erase_node(node)
    return make_boxed_func(gm)


def _as_function(compiled: Boxed) -> Boxed:
    """FX can write calls only of what has a name."""

    def run_piece(args: list[object]) -> object:
        return compiled(args)

    return run_piece


class _Support(OperatorSupportBase):
    def __init__(self, unsupported: set[fx.Node]) -> None:
        self._unsupported = unsupported

    def is_node_supported(self, submodules: Mapping[str, nn.Module], node: fx.Node) -> bool:
        if node.op == "get_attr":  # A subgraph goes with its caller. A constant is passed in.
            is_subgraph = isinstance(_graphs.attribute(node), fx.GraphModule)
            return is_subgraph and self._unsupported.isdisjoint(node.users)
        if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
            return self.is_node_supported(submodules, node.args[0])
        return node.op == "call_function" and node not in self._unsupported
