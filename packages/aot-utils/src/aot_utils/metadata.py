"""The metadata that says where the nodes of a joint graph came from."""

from __future__ import annotations

import copy

from torch import fx

from . import _graphs

__all__ = ["copy_fwd_metadata_to_bw_nodes"]


def copy_fwd_metadata_to_bw_nodes(fx_g: fx.GraphModule) -> None:
    """Give each backward node of a joint graph and its subgraphs its forward node's metadata.

    It gets `fwd_nn_module_stack` and `fwd_source_fn_stack`, the forward's `custom` annotations over
    its own, and its `stack_trace` if it has none. Additions of gradients have no one forward node,
    and are left alone.
    """
    nodes = [
        node
        for gm in _graphs.graph_modules(fx_g)
        for node in gm.graph.nodes
        if "seq_nr" in node.meta and node.op not in ("placeholder", "output")
    ]
    forward: dict[int, fx.Node] = {}
    for node in nodes:
        # Autograd's number moves on only at a node that has a backward, so that one comes first.
        if not _is_backward(node):
            forward.setdefault(node.meta["seq_nr"], node)
    for node in filter(_is_backward, nodes):
        source = forward.get(node.meta["seq_nr"])
        if source is None or node.meta.get("is_gradient_acc"):
            continue
        for key in ("nn_module_stack", "source_fn_stack"):
            node.meta[f"fwd_{key}"] = source.meta.get(key)
        if source.meta.get("custom") is not None:
            node.meta["custom"] = node.meta.get("custom", {}) | copy.deepcopy(source.meta["custom"])
        if not node.meta.get("stack_trace") and source.meta.get("stack_trace"):
            node.meta["stack_trace"] = source.meta["stack_trace"]


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
