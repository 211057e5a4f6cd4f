"""From the origins of a call's nodes to its source lines."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from .._format.model import Origin, Source

Node = TypeVar("Node", bound=Hashable)


def infer_missing(
    origins: dict[Node, Origin | None],
    nodes: Sequence[Node],
    inputs: Callable[[Node], Iterable[Node]],
    users: Callable[[Node], Iterable[Node]],
    is_input: Callable[[Node], bool],
) -> None:
    """A node with no source line gets the line of one of its inputs, or else of its users."""

    def take(node: Node, neighbours: Iterable[Node]) -> None:
        if origins[node] is None and (
            near := next(filter(None, map(origins.get, neighbours)), None)
        ):
            origins[node] = Origin(near.stack, near.module, near.pre_grad, inferred=True)

    for node in nodes:
        take(node, [n for n in inputs(node) if not is_input(n)][::-1])
    for node in reversed(nodes):
        take(node, users(node))
    for node in nodes:
        take(node, inputs(node))


def sources(parts: Sequence[tuple[Origin, float]]) -> tuple[Source, ...]:
    """One entry a line, the heaviest first, each with the module that does most of it."""
    whole = sum(weight for _, weight in parts)
    lines: dict[tuple[str, int], dict[str | None, float]] = {}
    direct = set()
    for origin, weight in parts:
        place = origin.stack[-1].file, origin.stack[-1].line
        modules = lines.setdefault(place, {})
        modules[origin.module] = modules.get(origin.module, 0.0) + weight / whole
        if not origin.inferred:
            direct.add(place)
    found = [
        Source(
            *place,
            module=max(modules, key=modules.__getitem__),
            share=round(sum(modules.values()), 6),
            inferred=place not in direct,
        )
        for place, modules in lines.items()
    ]
    return tuple(sorted(found, key=lambda source: -source.share))
