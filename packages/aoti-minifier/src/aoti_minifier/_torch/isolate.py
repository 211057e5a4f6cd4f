"""Judges operators on identical inputs, where the verdict on a whole program is unsure.

To cut a value is to return it as an output, and to hand its users eager's value as a new input.
No difference crosses a cut, so neither does the allowance for rounding.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .eager import Eager, EagerInterpreter, Slot, flat_inputs, is_dense, is_float
from .judge import Judge, Mismatch

# Operators whose floats jump. Those that turn floats into indices or truth values jump too.
JUMPS = re.compile(
    r"aten\.(floor|ceil|trunc|round|fix|frac|sign|sgn|heaviside|remainder|fmod|floor_divide"
    r"|threshold|hardshrink|fake_quantize\w+|div(?=\.\w+_mode))\."
)
# On identical inputs these have one right result, so rounding excuses nothing.
EXACT = re.compile(r"aten\.(floor|ceil|trunc|round)\.default")


def judge_operators(
    whole: Judge,
    unsure: Sequence[Mismatch],
    run: Callable[[ExportedProgram, int], dict[Slot, Any]],
) -> tuple[list[Mismatch], str]:
    """The unsure results that a wrong operator feeds, or else why they are taken for no fault.

    `run(program, calls)` compiles a program and returns its results. The first program is cut
    only around the operators that jump or are random, so that the other fusions stay. If that
    leaves a doubt, the second is cut after every operator.
    """
    assert isinstance(whole.program, ExportedProgram)
    graph = _Recording(whole.program)
    jumps = [node for node in graph.calls if graph.jumps(node)]
    jumped = {value for node in jumps for value in graph.results(node)}
    around = jumped | {operand for node in jumps for operand in node.all_input_nodes}
    stored = {node for node in graph.calls if not getattr(node.target, "is_view", False)}
    few, every = graph.tensors(around), graph.tensors(around | stored)

    for cuts in [few, every] if few and few != every else [every]:
        judge = Judge(program := graph.cut(cuts), whole.grids)
        verdict = judge.compare(run(program, judge.eager.calls))
        nodes = {m: graph.source(m, cuts) for m in verdict.wrong + verdict.unsure}
        faults = verdict.wrong + [
            m for m in verdict.unsure if m.cause != "random" and EXACT.match(_target(nodes[m]))
        ]
        how = "on identical inputs"
        if cuts != every:  # then the value that is wrong may lie well after the operator at fault
            how = f"even with eager's values around {_targets(jumps)}"
        if wrong := graph.fed_by({fault: nodes[fault] for fault in faults}, unsure, how):
            return wrong, ""
        if all(node in jumped for node in nodes.values()):
            break

    reasons = []
    if any(m.cause != "random" for m in unsure):
        flips = [node for node in jumps if node not in graph.drew]
        example = f", which can flip {_targets(flips)}," if flips else ""
        reasons.append(f"rounding{example} can move the results that far")
    if any(m.cause == "random" for m in unsure):
        reasons.append(f"{_targets(graph.drew) or 'a body'} draws other numbers once compiled")
    where = "each operator" if cuts == every else "the rest of the program"
    reasons.append(f"on identical inputs {where} agrees with eager, to within its own rounding")
    reason = ", and ".join(reasons)
    if faults:
        names = _targets(nodes[fault] for fault in faults)
        reason += f", except for {names}, on which these results do not depend"
    return [], reason


class _Recording:
    """A program without mutation, except at its end, and the value that eager gives each node."""

    def __init__(self, program: ExportedProgram) -> None:
        self.module = program.run_decompositions({}).module(check_guards=False)
        self.inputs = flat_inputs(program)
        interpreter = EagerInterpreter(self.module, Eager(program))
        interpreter.garbage_collect_values = False
        interpreter.run(*flat_inputs(program, copied=True), enable_io_processing=False)
        self.values, self.drew = interpreter.env, interpreter.drew
        nodes = self.module.graph.nodes
        self.placeholders = [node for node in nodes if node.op == "placeholder"]
        self.outputs = pytree.tree_leaves(self.module.graph.output_node().args)
        self.writes = [node for node in nodes if node.target is torch.ops.aten.copy_.default]
        self.calls = [n for n in nodes if n.op == "call_function" and n not in self.writes]

    def jumps(self, node: fx.Node) -> bool:
        if node in self.drew:
            return True
        operands = pytree.tree_leaves([self.values[x] for x in node.all_input_nodes])
        if node.target is operator.getitem or not any(map(is_float, operands)):
            return False
        results = [x for x in pytree.tree_leaves(self.values[node]) if is_dense(x)]
        discrete = any(not (x.is_floating_point() or x.is_complex()) for x in results)
        return discrete or bool(JUMPS.match(_target(node)))

    def results(self, node: fx.Node) -> list[fx.Node]:
        return [node, *(user for user in node.users if user.target is operator.getitem)]

    def tensors(self, nodes: set[fx.Node]) -> list[fx.Node]:
        """Those of these nodes that can be cut, in the order of the graph."""
        return [n for n in self.calls if n in nodes and n.users and is_dense(self.values[n])]

    def cut(self, cuts: Sequence[fx.Node]) -> ExportedProgram:
        """Its inputs and outputs are those of the program, and then one for each cut."""
        graph = fx.Graph()
        computed = {node: graph.placeholder(node.name) for node in self.placeholders}
        given = {node: graph.placeholder(f"eager_{node.name}") for node in cuts}
        for node in self.module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                operands = {} if node in self.writes else given
                copy = graph.node_copy(node, lambda x, o=operands: o.get(x) or computed[x])  # type: ignore[misc]
                computed[node], copy.meta = copy, {}
        graph.output(fx.map_arg((*self.outputs, *cuts), computed.__getitem__))
        inputs = (*self.inputs, *(self.values[node].clone() for node in cuts))
        dynamic = tuple(_dynamic_dimensions(node) for node in (*self.placeholders, *cuts))
        module = fx.GraphModule(self.module, graph)
        return torch.export.export(module, inputs, dynamic_shapes=dynamic, strict=False)

    def source(self, slot: Slot, cuts: Sequence[fx.Node]) -> Any:
        """The node behind a result of the program with these cuts."""
        own = self.outputs if slot.role == "output" else self.placeholders
        return None if slot.index is None else [*own, *cuts][slot.index]

    def fed_by(
        self, faults: dict[Mismatch, Any], unsure: Sequence[Mismatch], how: str
    ) -> list[Mismatch]:
        """The unsure results that depend on the node of a fault, each with the first such."""
        upstream: dict[Any, Mismatch] = {}
        direct = {node: fault for fault, node in reversed(faults.items())}
        for node in self.module.graph.nodes:
            found = [*map(upstream.get, node.all_input_nodes), direct.get(node)]
            if fault := next(filter(None, found), None):
                upstream[node] = fault
        wrong = []
        for result in unsure:
            nodes = [self.source(result, ())]
            if result.role == "input" or result.call:
                nodes += self.writes
            if fault := next(filter(None, map(upstream.get, nodes)), None):
                node = faults[fault]
                culprit = f"{node.name} = {_target(node)}" if node in self.calls else fault.name
                message = f"{result.message}; {how}, {culprit} {fault.message}"
                wrong.append(replace(result, cause=fault.cause, message=message))
        return wrong


def _dynamic_dimensions(node: fx.Node) -> dict[int, Any] | None:
    sizes = enumerate(getattr(node.meta.get("val"), "shape", ()))
    return {i: torch.export.Dim.AUTO for i, size in sizes if isinstance(size, torch.SymInt)} or None


def _target(node: Any) -> str:
    """The operator that gave a value, which may be one of several results."""
    if not isinstance(node, fx.Node):
        return ""
    return _target(node.args[0]) if node.target is operator.getitem else str(node.target)


def _targets(nodes: Iterable[Any]) -> str:
    return ", ".join(sorted(set(map(_target, nodes)))[:4])
