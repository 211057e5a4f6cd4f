"""Sequence lengths that attention takes on the host, and that change without a new recording."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .._torch.basics import Operator, leaves
from .operators import named_arguments
from .piece import Piece, operator_of


@dataclass(frozen=True)
class Lengths:
    calls: int
    inputs: frozenset[int]  # Those that serve only as lengths, and so may differ in a replay.
    # From the inputs, the arguments to update in each attention call.
    values: Callable[[list[Any]], list[dict[str, Any]]]


def _values(
    calls: list[dict[str, Any]], positions: dict[fx.Node, int], args: list[Any]
) -> list[dict[str, Any]]:
    def value_of(node: fx.Node) -> Any:
        if node in positions:
            return args[positions[node]]
        target: Any = node.target
        return target(*fx.map_arg(node.args, value_of))

    return [
        {
            name: [*fx.map_arg(value, value_of)] if isinstance(value, list) else value_of(value)
            for name, value in call.items()
        }
        for call in calls
    ]


def find_lengths(
    piece: Piece, length_arguments: Callable[[Operator, Mapping[str, Any]], Sequence[str]]
) -> Lengths | None:
    known = {node for node in piece.inputs if _is_on_host(node.meta.get("val"))}
    arithmetic, calls = [], []
    # An input that is saved for the backward is passed on as it came.
    fixed = _nodes(piece.outputs).difference(piece.inputs)
    for node in piece.nodes:
        op = operator_of(node)
        if op is None and known.issuperset(node.all_input_nodes):
            known.add(node)
            arithmetic.append(node)
            continue
        named = (
            named_arguments(op, node.args, node.kwargs) if op else dict(node.kwargs, _=node.args)
        )
        if op and (names := length_arguments(op, named)):
            changing = [n for n in names if (s := _nodes(named.get(n))) and known.issuperset(s)]
            calls.append({name: named.pop(name) for name in changing})
        fixed |= _nodes(named)
    if not any(calls):
        return None
    for node in reversed(arithmetic):
        if node in fixed:
            fixed.update(node.all_input_nodes)
    positions = {node: i for i, node in enumerate(piece.inputs)}
    free = frozenset(positions[node] for node in (known - fixed) & {*positions})
    return Lengths(len(calls), free, partial(_values, calls, positions))


def _nodes(value: Any) -> set[fx.Node]:
    return {leaf for leaf in leaves(value) if isinstance(leaf, fx.Node)}


def _is_on_host(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and not value.is_floating_point()
    return isinstance(value, int | torch.SymInt)
