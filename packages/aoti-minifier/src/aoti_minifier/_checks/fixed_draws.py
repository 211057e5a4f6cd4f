"""A twin of a random graph, which takes eager's draws as inputs and so can be compared."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._torch.control_flow import rewritten, with_bodies
from .._torch.training import FlatProgram, Step

aten = torch.ops.aten
_DROPOUTS = {"dropout", "feature_dropout"}
# Operators that drop elements inside, with the argument and value that make them stop.
_SWITCHES = {"dropout_p": 0.0, "dropout": 0.0, "train": False, "training": False}


class FixedDraws:
    def __init__(self, program: FlatProgram) -> None:
        self._random = rewritten(program.graph_module, {})
        for inner in with_bodies(self._random):
            for node in list(inner.graph.nodes):
                _switch_off(node, in_body=inner is not self._random)
            inner.recompile()
        self._sites = [node for node in self._random.graph.nodes if _draws(node)]
        self.module = fx.GraphModule(self._random, copy.deepcopy(self._random.graph))
        graph, names = self.module.graph, {node.name for node in self._sites}
        first = next(node for node in graph.nodes if node.op != "placeholder")
        start = first.prev
        for node in [node for node in graph.nodes if node.name in names]:
            with graph.inserting_after(start):
                start = graph.placeholder(f"{node.name}_draw")
            start.meta["val"] = node.meta["val"]
            writes = node.target._schema.is_mutable
            if _name(node) in _DROPOUTS:
                node.target, node.args = (
                    (aten.mul_ if writes else aten.mul).Tensor,
                    (node.args[0], start),
                )
            elif writes:
                node.target, node.args = aten.copy_.default, (node.args[0], start)
            else:
                node.target, node.args = aten.clone.default, (start,)
            node.kwargs = {}
        self.module.recompile()
        self.changed = bool(self._sites)

    def inputs(self, given: Sequence[Any]) -> list[Any]:
        """The program's inputs, and then a draw for each random operator."""
        draws, sites = [], set(self._sites)

        class Drawing(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                result = super().run_node(node)
                if node in sites and _name(node) in _DROPOUTS:
                    args, kwargs = self.fetch_args_kwargs_from_env(node)
                    draws.append(node.target(torch.ones_like(result), *args[1:], **kwargs))  # type: ignore[operator]
                elif node in sites:
                    draws.append(result.clone())
                return result

        with torch.no_grad():
            Step(given).forward(Drawing(self._random).run)
        return [*given, *draws]


def _name(node: fx.Node) -> str:
    return str(node.target).split(".")[1].rstrip("_")


def _arguments(node: fx.Node) -> dict[str, Any]:
    formals = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((formal.name for formal in formals), node.args, strict=False))
    return {formal.name: formal.default_value for formal in formals} | given | dict(node.kwargs)


def _may_draw(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _draws(node: fx.Node) -> bool:
    if not (_may_draw(node) and isinstance(node.meta.get("val"), torch.Tensor)):
        return False
    arguments = _arguments(node)
    if _name(node) in _DROPOUTS:
        return bool(arguments["train"] and arguments["p"])
    return not arguments.keys() & _SWITCHES


def _switch_off(node: fx.Node, in_body: bool) -> None:
    """A body can take no more inputs, so its dropout only scales."""
    if not _may_draw(node):
        return
    if _name(node) in _DROPOUTS:
        if in_body and _draws(node):
            scale = 1 / max(1 - _arguments(node)["p"], 1e-3)
            target = aten.mul_ if node.target._schema.is_mutable else aten.mul  # type: ignore[union-attr]
            node.target, node.args, node.kwargs = target.Tensor, (node.args[0], scale), {}
        return
    names = list(_arguments(node))
    if switch := next((name for name in _SWITCHES if name in names), None):
        if names.index(switch) < len(node.args):
            node.update_arg(names.index(switch), _SWITCHES[switch])
        elif switch in node.kwargs:
            node.update_kwarg(switch, _SWITCHES[switch])
