"""The scheduler's graph, and the FX graph clustered by kernel, as Graphviz sources.

One drawing of a whole transformer can be neither laid out nor read. So each is cut into parts in
the order of execution, which also keeps the layout time linear in the size of the model.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import graphviz

from .._common.text import plain
from .._format import words
from .._format.model import Call, Graph, Node, Source, Step
from .._format.places import Places
from .._parsing.operators import is_view

SCHEDULER, FX = "graph_diagram", "orig_fx_graph_diagram"

_STEPS_IN_PART, _NODES_IN_PART, _NODES_IN_CLUSTER = 32, 48, 60
_LABEL_WIDTH = 44
_FONT = {"fontname": "Helvetica", "fontsize": "11"}
STYLES = {
    "extern": {"shape": "box", "style": "filled", "fillcolor": "#dbe9fb"},
    "template": {"shape": "component", "style": "filled", "fillcolor": "#eadcf8"},
    "nop": {"shape": "box", "style": "dashed,rounded", "color": "#9aa3ad", "fontcolor": "#5c6670"},
    "compute": {"shape": "box", "style": "filled,rounded", "fillcolor": "#dcf2e0"},
    "fused": {"shape": "box", "style": "filled,rounded,bold", "fillcolor": "#fde8c8"},
}
_LIBRARY = ("extern", "fallback")
_CLUSTER_COLOURS = {"extern": "#dbe9fb", "fallback": "#dbe9fb", "template": "#eadcf8"}


@dataclass(frozen=True)
class Part:
    diagram: str
    number: int
    calls: tuple[int, ...]
    source: str

    @property
    def stem(self) -> str:
        return self.diagram if self.number == 1 else f"{self.diagram}.{self.number}"


def label(*lines: str) -> str:
    """Any text, as lines that dot prints unchanged."""
    shown = (words.clip(plain(line), _LABEL_WIDTH) for line in lines if line)
    escaped = (graphviz.escape(line).replace("&", "&amp;") for line in shown)
    text: str = graphviz.nohtml(r"\n".join(escaped))
    return text


def scheduler_parts(graph: Graph, places: Places) -> Iterator[Part]:
    size = _even_size(len(graph.steps), _STEPS_IN_PART)
    for number, start in enumerate(range(0, len(graph.steps), size), 1):
        dot = _new(graph, number)
        steps = graph.steps[start : start + size]
        for index, step in enumerate(steps, start):
            call = None if step.call is None else graph.calls[step.call]
            earlier = sorted({source // size + 1 for source in step.inputs if source < start})
            reads = f"reads from part {', '.join(map(str, earlier))}" if earlier else ""
            text = label(*_step_lines(step, call, places), reads)
            attributes = {} if step.call is None else {"id": f"call-{step.call}-{index}"}
            dot.node(f"s{index}", text, tooltip=" ", **STYLES[step.kind], **attributes)
            dot.edges((f"s{source}", f"s{index}") for source in step.inputs if source >= start)
        calls = dict.fromkeys(step.call for step in steps if step.call is not None)
        yield Part(SCHEDULER, number, tuple(calls), dot.source)


def _step_lines(step: Step, call: Call | None, places: Places) -> list[str]:
    if call is None:
        return [f"{step.kind}: {step.name}", step.value]
    operators = ", ".join(op.rpartition(".")[2] for op in step.ops)
    time = "" if call.time_us is None else f", call takes {words.duration(call.time_us)}"
    return [
        textwrap.shorten(f"{step.kind}: {operators}", _LABEL_WIDTH, placeholder=" …"),
        call.kernel,
        step.value + time,
        _place(step.source, places),
        (step.source.module if step.source else None) or "",
    ]


def fx_parts(graph: Graph, places: Places) -> Iterator[Part]:
    """A node that several kernels compute again is drawn in each. Views are left out."""
    nodes = {node.name: node for node in graph.nodes}
    order = {name: index for index, name in enumerate(nodes)}
    in_library = {n for call in graph.calls if call.kind in _LIBRARY for n in call.nodes}
    clusters = []
    for call in graph.calls:
        members = [
            nodes[name] for name in sorted(set(call.nodes) & set(nodes), key=order.__getitem__)
        ]
        clusters.append([node for node in members if not is_view(node.op)] or members[-1:])
    for number, calls in enumerate(_split([len(cluster) for cluster in clusters]), 1):
        dot = _new(graph, number)
        drawn: dict[str, str] = {}
        for index in calls:
            call, members = graph.calls[index], clusters[index]
            hidden = max(0, len(members) - _NODES_IN_CLUSTER)
            time = "" if call.time_us is None else words.duration(call.time_us)
            edges = []
            with dot.subgraph(name=f"cluster_{index}") as cluster:
                cluster.attr(
                    label=label(call.kernel, time, f"{hidden} nodes not drawn" if hidden else ""),
                    labeljust="l",
                    id=f"call-{index}",
                    tooltip=" ",
                    style="filled,rounded",
                    color="#9aa3ad",
                    fillcolor=_CLUSTER_COLOURS.get(call.kind, "#fde8c8"),
                )
                for node in members[hidden:]:
                    name = f"c{index}n{order[node.name]}"
                    edges += [(drawn[n], name) for n in _operands(node, nodes) if n in drawn]
                    drawn[node.name] = name
                    is_copy = call.kind not in _LIBRARY and node.name in in_library
                    title = f"a copy for {node.op}" if is_copy else f"{node.op}  {node.value}"
                    text = label(title, _node_place(node, graph, places))
                    cluster.node(name, text, id=f"call-{index}-{order[node.name]}", tooltip=" ")
            dot.edges(edges)
        yield Part(FX, number, tuple(calls), dot.source)


def _operands(node: Node, nodes: dict[str, Node]) -> list[str]:
    """The node's inputs, and what those that are views look at."""
    found: dict[str, None] = {}
    pending = list(node.inputs)
    while pending:
        name = pending.pop()
        if name in nodes and name not in found:
            found[name] = None
            if is_view(nodes[name].op):
                pending += nodes[name].inputs
    return list(found)


def _split(sizes: Sequence[int]) -> Iterator[list[int]]:
    part: list[int] = []
    filled = 0
    for index, size in enumerate(sizes):
        if part and filled + size > _NODES_IN_PART:
            yield part
            part, filled = [], 0
        part.append(index)
        filled += max(size, 2)
    if part:
        yield part


def _even_size(count: int, most: int) -> int:
    parts = max(1, -(-count // most))
    return max(1, -(-count // parts))


def _new(graph: Graph, number: int) -> graphviz.Digraph:
    return graphviz.Digraph(
        name=f"{graph.kind}_{number}",
        graph_attr={"nodesep": "0.25", "ranksep": "0.3", "tooltip": " ", **_FONT},
        node_attr={
            "shape": "box",
            "style": "filled",
            "fillcolor": "white",
            "height": "0.3",
            **_FONT,
        },
        edge_attr={"color": "#5c6670", "arrowsize": "0.7", "tooltip": " "},
    )


def _place(source: Source | None, places: Places) -> str:
    return places.place(source.file, source.line) if source else ""


def _node_place(node: Node, graph: Graph, places: Places) -> str:
    if not node.origins:
        return ""
    frame = graph.origins[node.origins[0]].stack[-1]
    return places.place(frame.file, frame.line)
