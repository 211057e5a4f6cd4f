"""Edits of a graph's operators. Each returns a new graph, which may or may not still run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from .._case.graph import (
    Arg,
    Body,
    Code,
    Graph,
    Items,
    Node,
    Ref,
    bodies,
    leaves,
    map_arg,
    map_node,
    results,
    uses,
    walk,
)


def remove(graph: Graph, names: Collection[str], *, expose: bool = True) -> Graph:
    """Cut nodes out. What they gave becomes an input, with the value that eager had there.

    What they took becomes an output, so that it is computed and stored as before. Without
    `expose`, that is only done for values that would otherwise be dead.
    """
    kept = tuple(node for node in graph.nodes if node.name not in names)
    wanted = {name for node in graph.nodes if node.name in names for name in uses(node)}
    if not expose:
        wanted -= {name for node in kept for name in uses(node)}
    wanted.update(graph.outputs)
    tensors = [name for name in results(kept) if graph.tensor(name)]
    outputs = [name for name in tensors if name in wanted] or tensors[-1:]
    return replace(graph, nodes=kept, outputs=tuple(outputs))


def keep(graph: Graph, names: Collection[str]) -> Graph:
    return remove(graph, {node.name for node in graph.nodes if node.name not in names})


def bypass(graph: Graph, names: Collection[str]) -> Graph:
    """Cut nodes out, and wire their users to the nearest value before them that fits.

    This keeps a connection between operators that are far apart.
    """
    wires = _wires(graph, graph.nodes, names, set(results(graph.nodes)))
    rewired = _rewire(graph.nodes, wires)
    outputs = tuple(wires.get(name, name) for name in graph.outputs)
    return remove(replace(graph, nodes=rewired, outputs=outputs), names, expose=False)


def _wires(
    graph: Graph, nodes: Iterable[Node], names: Collection[str], allowed: Collection[str]
) -> dict[str, str]:
    def form(name: str) -> object:
        tensor = graph.tensor(name)
        return (tensor.dtype, tensor.shape, tensor.device) if tensor else name

    sources: dict[str, list[str]] = {}
    wires = {}
    for node in nodes:
        if node.name in names:
            before = [s for name in uses(node) for s in sources.get(name, [name]) if s in allowed]
            for result in results([node]):
                sources[result] = list(dict.fromkeys(before))
                if fitting := [name for name in before if form(name) == form(result)]:
                    wires[result] = fitting[0]
    return wires


def _rewire(nodes: Iterable[Node], wires: dict[str, str]) -> tuple[Node, ...]:
    return tuple(map_node(node, lambda arg: _renamed(arg, wires)) for node in nodes)


def _renamed(arg: Arg, wires: dict[str, str]) -> Arg:
    return replace(arg, name=wires[arg.name]) if isinstance(arg, Ref) and arg.name in wires else arg


def with_outputs(graph: Graph, outputs: Iterable[str]) -> Graph:
    """The graph with these outputs, and without the nodes that then have no effect."""
    outputs = tuple(outputs)
    return replace(graph, nodes=_live(graph.nodes, outputs), outputs=outputs)


def _live(nodes: tuple[Node, ...], outputs: Iterable[str]) -> tuple[Node, ...]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.mutates or needed.intersection(node.results):
            needed.update(uses(node))
            kept.append(node)
    return tuple(reversed(kept))


def ancestors(
    graph: Graph, names: Iterable[str], steps: int | None = None, stop: Collection[str] = ()
) -> set[str]:
    """These nodes and those up to `steps` before them, not looking behind the values in `stop`."""
    producer = {result: node for node in graph.nodes for result in node.results}
    found = set(names)
    edge = [node for node in graph.nodes if node.name in found]
    for _ in range(len(graph.nodes) if steps is None else steps):
        before = [
            producer[n] for node in edge for n in uses(node) if n in producer and n not in stop
        ]
        edge = list({node.name: node for node in before if node.name not in found}.values())
        found.update(node.name for node in edge)
    return found


def without_arguments(graph: Graph, names: Collection[str]) -> Graph:
    """Pass None in place of these tensors where they are optional, as a bias is."""

    def drop(arg: Arg) -> Arg:
        return Code("None") if isinstance(arg, Ref) and arg.optional and arg.name in names else arg

    return replace(graph, nodes=tuple(map_node(node, drop) for node in graph.nodes))


def inlined(graph: Graph) -> Iterator[Graph]:
    """The graph with a `cond` or a loop replaced by one run of one of its bodies."""
    for index, node in enumerate(graph.nodes):
        operands = [arg for group in node.args if isinstance(group, Items) for arg in group.items]
        if node.op == "invoke_subgraph":
            operands = list(node.args[1:])
        for body in bodies(node):
            returned = list(leaves([body.returns]))
            if len(operands) != len(body.parameters) or len(returned) != len(node.results):
                continue
            bound = dict(zip(body.parameters, operands, strict=True))

            def bind(arg: Arg, bound: dict[str, Arg] = bound) -> Arg:
                return bound.get(arg.name, arg) if isinstance(arg, Ref) else arg

            wires = {
                result: value.name
                for result, value in zip(node.results, map(bind, returned), strict=True)
                if isinstance(value, Ref)
            }
            inner = (map_node(n, bind) for n in body.nodes)
            nodes = (*graph.nodes[:index], *inner, *_rewire(graph.nodes[index + 1 :], wires))
            yield replace(graph, nodes=nodes, outputs=tuple(wires.get(n, n) for n in graph.outputs))


def _swapped(old: Arg, new: Arg, arg: Arg) -> Arg:
    return new if arg == old else arg


def reduced_bodies(graph: Graph) -> Iterator[Graph]:
    """The graph with one operator fewer in one of its bodies."""

    loops = [b for node in walk(graph.nodes) if node.op == "while_loop" for b in bodies(node)]

    def counts(node: Node) -> bool:
        tensors = map(graph.tensor, results([node]))
        return all(t is None or (t.numel == 1 and "float" not in t.dtype) for t in tensors)

    def reduced(nodes: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
        # A region that is called twice changes in both places.
        for body in dict.fromkeys(body for node in nodes for body in bodies(node)):
            for smaller in smaller_bodies(body):
                yield tuple(map_node(node, partial(_swapped, body, smaller)) for node in nodes)

    def smaller_bodies(body: Body) -> Iterator[Body]:
        local = {*body.parameters, *results(body.nodes)}
        # Without its counter or its condition, a loop most likely never ends.
        free = [node for node in body.nodes if not (body in loops and counts(node))]
        for node in reversed(free):
            for names in ({n.name for n in free[: free.index(node) + 1]}, {node.name}):
                wires = _wires(graph, body.nodes, names, local)
                rest = _rewire((n for n in body.nodes if n.name not in names), wires)
                returns = map_arg(body.returns, lambda arg, w=wires: _renamed(arg, w))  # type: ignore[misc]
                returned = [arg.name for arg in leaves([returns]) if isinstance(arg, Ref)]
                rest = _live(rest, returned)
                needed = {*returned, *(name for n in rest for name in uses(n))}
                if needed <= {*body.parameters, *results(rest)}:
                    yield replace(body, nodes=rest, returns=returns)
        for nodes in reduced(body.nodes):
            yield replace(body, nodes=nodes)

    return (replace(graph, nodes=nodes) for nodes in reduced(graph.nodes))
