"""Small operations on FX graphs."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator

from torch import fx, nn


def graph_modules(root: nn.Module) -> Iterator[fx.GraphModule]:
    """`root` and its subgraphs."""
    return (module for module in root.modules() if isinstance(module, fx.GraphModule))


def inputs(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: fx.Graph) -> list[fx.node.Argument]:
    result = graph.output_node().args[0]
    return list(result) if isinstance(result, list | tuple) else [result]


def attribute(node: fx.Node) -> object:
    """What a `get_attr` node gets."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def copied(gm: fx.GraphModule) -> fx.GraphModule:
    """A copy with copies of all its graphs. Tensors are shared."""
    result = fx.GraphModule(gm, copy.deepcopy(gm.graph))
    for name, child in result.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(result, name, copied(child))
    result.meta = dict(gm.meta)
    return result
