"""A stretch of consecutive nodes of a graph, as a function of its own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, TypeVar

from torch import fx

from .._torch.basics import Operator
from .operators import (
    PARTIAL_WRITES,
    addresses_storage,
    base_name,
    draws,
    named_arguments,
    returns_alias,
    written_arguments,
)

# Takes its arguments in one list and empties it, so that each can be freed after its last use.
Boxed = Callable[[list[Any]], Sequence[Any]]
# In a node's `meta`: a function that is called in place of the node's operator.
REPLACEMENT = "npugraph_replacement"
Result = TypeVar("Result")


def run_to_end(steps: Generator[None, None, Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def operator_of(node: fx.Node) -> Operator | None:
    return node.target if isinstance(node.target, Operator) else None


def attribute_of(node: fx.Node) -> Any:
    return reduce(getattr, str(node.target).split("."), node.graph.owning_module)


def aliases_of(node: Any) -> Iterator[fx.Node]:
    """`node`, then what it is a view of, and so on."""
    while isinstance(node, fx.Node):
        yield node
        through = node.args[0] if node.target is operator.getitem else node
        op = operator_of(through) if isinstance(through, fx.Node) else None
        if op is None or not returns_alias(op):
            return
        node = node.args[0]


def written_nodes(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Those whose memory one of `nodes` writes to."""
    return {
        alias
        for node in nodes
        if (op := operator_of(node))
        for argument in written_arguments(op, named_arguments(op, node.args, node.kwargs))
        for alias in aliases_of(argument)
    }


class Piece:
    def __init__(self, nodes: list[fx.Node], inputs: list[fx.Node], outputs: Sequence[Any]) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs, list(outputs)
        self.running: fx.Node | None = None
        self._calls = [(node, op) for node in nodes if (op := operator_of(node))]

    def views_of(self, bases: Container[fx.Node]) -> frozenset[int]:
        """The positions of the inputs that are `bases`, or views of them."""
        return frozenset(
            i for i, node in enumerate(self.inputs) if any(n in bases for n in aliases_of(node))
        )

    def written(self) -> frozenset[int]:
        targets = written_nodes(self.nodes)
        return frozenset(i for i, node in enumerate(self.inputs) if node in targets)

    def partly_written(self) -> frozenset[int]:
        """The inputs of which it changes a few elements, as of a cache."""
        targets = set()
        for op, named in self.calls():
            for argument in written_arguments(op, named):
                aliases = list(aliases_of(argument))
                names = {base_name(one).rstrip("_") for a in aliases if (one := operator_of(a))}
                # Custom operators get whole caches, and the positions to write to.
                custom = op.namespace != "aten" and "c10d" not in op.namespace
                if custom or base_name(op)[:-1] in PARTIAL_WRITES or names & {"slice", "select"}:
                    targets.update(aliases)
        return frozenset(i for i, node in enumerate(self.inputs) if node in targets)

    def unread(self) -> frozenset[int]:
        """The inputs that it at most passes on."""
        read = {source for node in self.nodes for source in node.all_input_nodes}
        return frozenset(i for i, node in enumerate(self.inputs) if node not in read)

    def passed_on(self) -> dict[int, int]:
        """For each output that is an input, that input."""
        positions: dict[Any, int] = {node: i for i, node in enumerate(self.inputs)}
        return {
            at: positions[node]
            for at, node in enumerate(self.outputs)
            if isinstance(node, fx.Node) and node in positions
        }

    def calls(self) -> Iterator[tuple[Operator, dict[str, Any]]]:
        return ((op, named_arguments(op, node.args, node.kwargs)) for node, op in self._calls)

    def addresses_storage(self) -> bool:
        return any(addresses_storage(op) for _, op in self._calls)

    def acts_beyond_its_tensors(self) -> bool:
        """Whether running it once more could be noticed, even on copies of its inputs."""
        return any(draws(op, named) or op.namespace != "aten" for op, named in self.calls())

    def communicates(self) -> bool:
        return any("c10d" in op.namespace for _, op in self._calls)

    def step_through(self, args: list[Any]) -> list[Any]:
        """Run node by node, with `running` set, so that a failure names its node."""
        return run_to_end(self.steps(args))

    def steps(self, args: list[Any]) -> Generator[None, None, list[Any]]:
        values = dict(zip(self.inputs, args, strict=True))
        args.clear()
        last_use = {used: node for node in self.nodes for used in node.all_input_nodes}
        fx.map_arg(self.outputs, lambda node: last_use.pop(node, None))

        def value_of(node: fx.Node) -> Any:
            return attribute_of(node) if node.op == "get_attr" else values[node]

        for node in self.nodes:
            self.running = node
            target: Any = node.meta.get(REPLACEMENT) or node.target
            values[node] = target(
                *fx.map_arg(node.args, value_of), **fx.map_arg(node.kwargs, value_of)
            )
            for used in node.all_input_nodes:
                if last_use.get(used) is node:
                    values.pop(used, None)
            yield
        self.running = None
        return list(fx.map_arg(self.outputs, value_of))

    def run(self, args: list[Any]) -> Sequence[Any]:
        return self._generated(args)

    def prepare(self) -> None:
        """Generate the code of `run` now, so that no call waits for it."""
        _ = self._generated

    @cached_property
    def _generated(self) -> Boxed:
        graph, attributes = fx.Graph(), {}
        box = graph.placeholder("box")
        copies = {
            node: graph.call_function(operator.getitem, (box, i))
            for i, node in enumerate(self.inputs)
        }
        graph.call_method("clear", (box,))

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:
                attributes[str(node.target)] = attribute_of(node)
                copies[node] = graph.node_copy(node)
            return copies[node]

        for node in self.nodes:
            copies[node] = graph.node_copy(node, copy_of)
            copies[node].target = node.meta.get(REPLACEMENT) or node.target
        graph.output(list(fx.map_arg(self.outputs, copy_of)))
        return fx.GraphModule(attributes, graph).forward  # type: ignore[no-any-return]
