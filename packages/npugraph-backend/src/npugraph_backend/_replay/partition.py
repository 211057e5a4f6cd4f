"""Cuts a graph into pieces that can be recorded and pieces that cannot.

No node moves, so writes and random draws keep their order without any analysis.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from .._analysis.operators import named_arguments
from .._analysis.piece import REPLACEMENT, Piece, operator_of
from .._analysis.recordable import (
    check_devices,
    check_operator,
    data_dependent_shape,
    device_of,
    skip_for,
    tensors_in,
)
from .._analysis.scalars import takes_by_value
from .._drivers import driver_for, has_driver
from .._options import Options
from .._report import Skip
from .._torch.basics import Operator, is_data_dependent, is_dense_kind, leaves

# These only launch kernels, which a device graph records like any others.
_LAUNCHERS = ("auto_functionalized", "triton_kernel_wrapper")


@dataclass
class Partition:
    # With the device on which to record each, or None.
    pieces: list[tuple[Piece, torch.device | None]] = field(default_factory=list)
    skips: dict[fx.Node, Skip] = field(default_factory=dict)
    operators: int = 0
    recorded_operators: int = 0


def _values(nodes: Any) -> Any:
    return fx.map_arg(nodes, lambda node: node.meta.get("val"))


def _judge(
    node: fx.Node, accelerated: bool, options: Options, constants: Collection[fx.Node]
) -> torch.device | Skip | None:
    """Where to record `node`, or why not. None for arithmetic on numbers, which can go anywhere."""
    if node in constants:
        return None
    op, target = operator_of(node), getattr(node.target, "__name__", str(node.target))
    results, inputs = tensors_in(_values(node)), tensors_in(_values(node.all_input_nodes))
    device = device_of(results + inputs)
    on_host = all(tensor.is_cpu for tensor in results + inputs)
    if not has_driver(device):
        return skip_for("no_driver", f"there is no driver for {device.type} tensors")
    if op is not None:
        node.meta[REPLACEMENT] = driver_for(device).replacement_for(op)
        named = named_arguments(op, node.args, node.kwargs)
        if skip := check_operator(op, dict(_values(named)), driver_for(device).on_host):
            return skip
    if is_data_dependent(_values([node, *node.all_input_nodes])):
        return data_dependent_shape(op or target)
    if not (results or inputs) or (op is not None and op.name().startswith("aten::sym_")):
        return None
    if not all(map(is_dense_kind, results + inputs)):
        return skip_for("incompatible", f"{op or target} uses a sparse or otherwise special tensor")
    if op is None and (on_host or not target.startswith(_LAUNCHERS)):
        return skip_for("incompatible", f"{target} cannot be recorded")
    wrapped = node.args[0] if op is None and node.args else None
    if isinstance(wrapped, Operator) and torch.Tag.cudagraph_unsafe in wrapped.tags:
        return skip_for("incompatible", f"{wrapped} cannot be recorded")
    if accelerated:
        if op is not None:
            lengths = driver_for(device).length_arguments(op, named)
            read = leaves([value for name, value in named.items() if name not in lengths])
            by_value = constants if takes_by_value(op) else ()
            sources = [one for one in read if isinstance(one, fx.Node) and one not in by_value]
            inputs = tensors_in(_values(sources))
        return check_devices(op or target, inputs, results, options.cpu_scalars) or device
    return device


def is_accelerated(graph: fx.Graph) -> bool:
    return any(not tensor.is_cpu for tensor in tensors_in(_values(list(graph.nodes))))


def partition(
    graph: fx.Graph,
    options: Options,
    failed: Mapping[fx.Node, Skip],
    constants: Collection[fx.Node] = (),
) -> Partition:
    """`failed` has the nodes that looked recordable, and proved not to be.

    `constants` are CPU scalars that are the same in every call.
    """
    result, accelerated = Partition(), is_accelerated(graph)
    runs: list[tuple[list[fx.Node], torch.device | None]] = []
    run_of: dict[fx.Node, list[fx.Node]] = {}
    waiting: list[fx.Node] = []
    unrecorded: dict[fx.Node, Skip] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is operator.getitem and node.args[0] in run_of:
            # It stays with its operator, so that no tuple passes between pieces.
            run_of[node] = run_of[node.args[0]]
            run_of[node].append(node)
            if node.args[0] in unrecorded:
                unrecorded[node] = unrecorded[node.args[0]]
            continue
        verdict = failed.get(node) or _judge(node, accelerated, options, constants)
        if verdict is None:
            waiting.append(node)
            continue
        if isinstance(verdict, Skip):
            unrecorded[node] = verdict
            if not _follows_from_another(node, verdict, unrecorded, result.skips):
                result.skips[node] = verdict
        device = None if isinstance(verdict, Skip) else verdict
        result.operators += 1
        result.recorded_operators += device is not None
        if not runs or runs[-1][1] != device:
            runs.append(([], device))
        run_of[node] = runs[-1][0]
        run_of[node] += [*waiting, node]
        waiting.clear()
    if not runs:
        runs.append(([], None))
    runs[-1][0].extend(waiting)
    result.pieces = [(_cut_out(nodes), device) for nodes, device in runs]
    return result


def _follows_from_another(
    node: fx.Node,
    skip: Skip,
    unrecorded: Mapping[fx.Node, Skip],
    reported: Mapping[fx.Node, Skip],
) -> bool:
    """One `nonzero` is one thing to fix, however many operators use its result."""
    if skip.cause == "no_driver":
        return skip in reported.values()
    sources = [source for source in node.all_input_nodes if source in unrecorded]
    if skip.cause == "data_dependent_shape":
        return is_data_dependent(_values(sources))
    return skip.cause == "cpu_node" and any(
        tensor.is_cpu for tensor in tensors_in(_values(sources))
    )


def _cut_out(nodes: list[fx.Node]) -> Piece:
    inside = set(nodes)
    used = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    return Piece(
        nodes,
        inputs=[source for source in used if source not in inside and source.op != "get_attr"],
        outputs=[node for node in nodes if not inside.issuperset(node.users)],
    )
