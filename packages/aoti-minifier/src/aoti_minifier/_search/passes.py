"""The passes: each proposes smaller cases to the oracle until it has no more.

Smaller means, in this order: fewer operators, fewer outputs, simpler inputs, smaller shapes, fewer
settings. Every proposal is smaller than the best case, so the search ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from .._case.case import Case
from .._case.graph import Graph, Ref, Tensor, arguments
from . import edits, shapes
from .oracle import Oracle

T = TypeVar("T")

# How to take each trait from an input. A result's `needs` has the same keys.
SIMPLIFICATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "values": lambda t: replace(t, literal="", file="", crop=""),
    "strides": lambda t: replace(t, stride=None, offset=0),
    "dynamic": lambda t: replace(t, symbols=(), traced=()),
    "weights": lambda t: replace(t, role="input"),
    "gradients": lambda t: replace(t, requires_grad=False),
}


def minimise(oracle: Oracle, granularity: int | None = None) -> None:
    """Ends on a case from which no single operator can be removed."""
    _operators(oracle, granularity)
    while True:
        before = oracle.best
        _outputs(oracle)
        _inputs(oracle)
        _sizes(oracle)
        _settings(oracle)
        if oracle.best == before:
            return
        oracle.record()
        before = oracle.best
        _operators(oracle, 1)
        if oracle.best == before:
            return


def _operators(oracle: Oracle, granularity: int | None) -> None:
    """Delta debugging: remove runs of operators, ever shorter, until no single one can go."""
    length = granularity or len(oracle.graph.nodes)
    while True:
        length = max(1, min(length, (len(oracle.graph.nodes) + 1) // 2))
        progress = _sweep(oracle, length)
        if length > 1:
            length = (length + 1) // 2
        elif not progress:
            if not oracle.adopt(edits.inlined(oracle.graph)):
                break
            oracle.record()
            length = len(oracle.graph.nodes)
    while oracle.adopt(edits.reduced_bodies(oracle.graph)):
        pass


def _sweep(oracle: Oracle, length: int) -> bool:
    """Try to remove each run of `length` operators, from the last to the first."""
    names = [node.name for node in oracle.graph.nodes]
    runs = [set(names[max(0, end - length) : end]) for end in range(len(names), 0, -length)]
    progress = False
    while oracle.adopt(g for run in runs for g in _removals(oracle.graph, run)):
        progress = True
        left = {node.name for node in oracle.graph.nodes}
        runs = runs[next(i for i, run in enumerate(runs) if not run & left) + 1 :]
    return progress


def _removals(graph: Graph, names: set[str]) -> Iterator[Graph]:
    yield edits.remove(graph, names)
    yield edits.bypass(graph, names)


def _drop(
    oracle: Oracle, items: Sequence[T], without: Callable[[Sequence[T]], Case | Graph]
) -> None:
    """Remove as many of `items` as possible: all of them, or else each half in turn."""
    if items and not oracle.adopt([without(items)]) and len(items) > 1:
        _drop(oracle, items[: len(items) // 2], without)
        _drop(oracle, items[len(items) // 2 :], without)


def _outputs(oracle: Oracle) -> None:
    def without(names: Sequence[str]) -> Graph:
        return edits.with_outputs(oracle.graph, (n for n in oracle.graph.outputs if n not in names))

    _drop(oracle, oracle.graph.outputs, without)


def _inputs(oracle: Oracle) -> None:
    def without_arguments(names: Sequence[str]) -> Graph:
        return edits.without_arguments(oracle.graph, names)

    inputs = oracle.graph.inputs()
    refs = (arg for node in oracle.graph.nodes for arg in arguments(node) if isinstance(arg, Ref))
    optional = dict.fromkeys(ref.name for ref in refs if ref.optional and ref.name in inputs)
    _drop(oracle, list(optional), without_arguments)

    def without(traits: Sequence[tuple[str, str]]) -> Graph:
        tensors = oracle.graph.inputs()
        for trait, name in traits:
            tensors[name] = SIMPLIFICATIONS[trait](tensors[name])
        return oracle.graph.with_values(tensors)

    traits = [(trait, name) for trait, names in needs(oracle.graph).items() for name in names]
    _drop(oracle, traits, without)


def needs(graph: Graph) -> dict[str, list[str]]:
    """For each trait, the inputs that still have it."""
    inputs = graph.inputs()
    found = {
        trait: [name for name, tensor in inputs.items() if simplify(tensor) != tensor]
        for trait, simplify in SIMPLIFICATIONS.items()
    }
    return {trait: names for trait, names in found.items() if names or trait != "gradients"}


def _sizes(oracle: Oracle) -> None:
    smallest = dict.fromkeys(shapes.sizes(oracle.graph), shapes.SMALLEST)
    if not smallest or oracle.adopt(shapes.resized(oracle.graph, smallest)):
        return
    settled: set[int] = set()
    while size := next((s for s in shapes.sizes(oracle.graph) if s not in settled), None):
        # Bisect the steps. Each success renames the size, and leaves the steps below it.
        steps = shapes.smaller_sizes(size)
        while steps:
            middle = (len(steps) - 1) // 2
            if oracle.adopt(shapes.resized(oracle.graph, {size: steps[middle]})):
                size, steps = steps[middle], steps[:middle]
            else:
                steps = steps[middle + 1 :]
        settled.add(size)


def _settings(oracle: Oracle) -> None:
    def without(keys: Sequence[str]) -> Case:
        settings = oracle.best.setup.settings
        return oracle.best.with_setup(settings={k: settings[k] for k in settings if k not in keys})

    _drop(oracle, list(oracle.best.setup.settings), without)
