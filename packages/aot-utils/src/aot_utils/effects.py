"""Operators with side effects.

AOTAutograd keeps them in order by threading a token through them: `with_effects(token, op, *args)`
returns a new token and then the results. Tokens arrive as extra inputs and leave as extra outputs.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from . import _graphs
from ._torch import basics

__all__ = ["is_with_effects", "is_with_effects_op", "unlift_tokens"]

_WITH_EFFECTS = torch.ops.higher_order.with_effects
_INVOKE = torch.ops.higher_order.invoke_subgraph


def is_with_effects(node: fx.Node) -> bool:
    """Whether `node` takes and returns a token: an effect, or a call of a subgraph that has one."""
    if node.op != "call_function":
        return False
    return node.target is _WITH_EFFECTS or _subgraph_with_tokens(node) is not None


def is_with_effects_op(node: fx.Node, op: object) -> bool:
    """Whether `node` is the effect `op`. `torch.ops.x.y` stands for all of its overloads."""
    if node.op != "call_function" or node.target is not _WITH_EFFECTS:
        return False
    return node.args[1] is op or any(node.args[1] is one for one in basics.overloads(op))


def unlift_tokens(
    fw_module: fx.GraphModule,
    fw_metadata: Any = None,
    aot_config: Any = None,
    bw_module: fx.GraphModule | None = None,
    *,
    inner_meta: Any = None,
) -> None:
    """Take the tokens out of the inputs and outputs of the graphs and their subgraphs, in place.

    Each graph then makes its first token itself, and sinks its last.

    Args:
        fw_metadata: AOTAutograd's, if you have it. The tokens are checked against its counts, and
            then removed from it.
        aot_config: Not used. It keeps the positions of torch's own function.
        inner_meta: Metadata whose `static_input_indices` count the tokens, as they do from torch
            2.16 on. They are moved to match.

    Raises `ValueError`, with nothing changed, if the counts do not agree.
    """
    expected: list[int | None] = [None, None]
    if fw_metadata is not None:
        expected = [len(fw_metadata.tokens), fw_metadata.num_backward_tokens]
    plans: dict[fx.GraphModule, _Plan] = {}
    for name, gm, count in zip(
        ("forward", "backward"), (fw_module, bw_module), expected, strict=True
    ):
        if gm is not None:
            _plan(gm, name, count, plans)
    if inner_meta is not None:
        gone = len(plans[fw_module].inputs)
        inner_meta.static_input_indices = [i - gone for i in inner_meta.static_input_indices]
    for plan in plans.values():
        plan.apply()
    if fw_metadata is not None:
        fw_metadata.tokens = {}
        if bw_module is not None:
            fw_metadata.num_backward_tokens = 0


class _Plan:
    """Found for all graphs before any is changed, since a caller looks into its subgraph."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.gm = gm
        nodes = [node for node in gm.graph.nodes if node.op == "call_function"]
        self.calls = {node: sub for node in nodes if (sub := _subgraph_with_tokens(node))}
        effects = {node for node in nodes if node.target is _WITH_EFFECTS} | self.calls.keys()
        taken = {node.args[2 if node in self.calls else 0] for node in effects}
        self.inputs = [
            n for n in _graphs.inputs(gm.graph) if n in taken or basics.is_token_input(n)
        ]
        self.outputs = [
            node
            for node in gm.graph.output_node().all_input_nodes
            if node in self.inputs
            or (node.target is operator.getitem and node.args[0] in effects and node.args[1] == 0)
        ]

    def apply(self) -> None:
        graph = self.gm.graph
        for call in self.calls:
            subgraph, name, token, *operands = call.args
            call.target, call.args = _WITH_EFFECTS, (token, _INVOKE, subgraph, name, *operands)
        if self.inputs:
            output = graph.output_node()
            kept = [
                i for i, value in enumerate(_graphs.outputs(graph)) if value not in self.outputs
            ]
            if isinstance(described := output.meta.get("desc"), list | tuple):
                output.meta["desc"] = [described[i] for i in kept if i < len(described)]
            output.args = (tuple(_graphs.outputs(graph)[i] for i in kept),)
            with graph.inserting_before(output):
                graph.call_function(torch.ops.prims._sink_tokens.default, (self.outputs,))
        first = next(node for node in graph.nodes if node.op != "placeholder")
        for token in self.inputs:
            with graph.inserting_before(first):
                made = graph.call_function(torch.ops.prims._make_token.default)
            made.meta["val"] = token.meta.get("val")
            token.replace_all_uses_with(made)
            graph.erase_node(token)
        self.gm.recompile()


def _plan(
    gm: fx.GraphModule, name: str, expected: int | None, plans: dict[fx.GraphModule, _Plan]
) -> None:
    plan = plans[gm] = _Plan(gm)
    taken, returned = len(plan.inputs), len(plan.outputs)
    if taken != returned or expected not in (None, taken):
        wanted = "" if expected is None else f", where AOTAutograd counts {expected}"
        raise ValueError(f"the {name} graph takes {taken} tokens and returns {returned}{wanted}")
    for call, subgraph in plan.calls.items():
        if subgraph not in plans:
            _plan(subgraph, f"{name} graph's {call.args[0]}", 1, plans)


def _subgraph_with_tokens(node: fx.Node) -> fx.GraphModule | None:
    source = node.args[0] if node.target is _INVOKE else None
    if not isinstance(source, fx.Node) or source.op != "get_attr":
        return None
    subgraph = _graphs.attribute(source)
    return subgraph if isinstance(subgraph, fx.GraphModule) and _Plan(subgraph).inputs else None
