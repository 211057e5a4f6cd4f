"""Smaller shapes for a graph: sizes change together, in its inputs and its shape arguments."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from .._case.graph import Arg, Body, Graph, Scalar, Size, Tensor, Value, arguments, map_node, walk

# A dimension of 1 is compiled in other ways than the rest, and hides most faults.
SMALLEST = 2


def sizes(graph: Graph) -> list[int]:
    """The sizes that could shrink, largest first."""
    found = {size for tensor in graph.inputs().values() for size in tensor.shape}
    found.update(a.value for n in walk(graph.nodes) for a in arguments(n) if isinstance(a, Size))
    return sorted((size for size in found if size > SMALLEST), reverse=True)


def smaller_sizes(size: int) -> list[int]:
    """What to try in place of `size`, smallest first. Odd steps keep a vector loop's tail."""
    steps = (2**power + size % 2 * (power > 1) for power in range(1, size.bit_length()))
    return [step for step in steps if step < size]


def resized(graph: Graph, changes: dict[int, int]) -> Iterator[Graph]:
    """Ways to make these changes of size. Only a run can tell which of them are valid."""
    yield _resized(graph, changes, "head")
    if len(changes) == 1:
        # Heads times width, or batch times tokens, must follow their factor.
        [(old, new)] = changes.items()
        multiples = {size: size // old * new for size in sizes(graph) if size % old == 0}
        yield _resized(graph, multiples, "head")
    yield _resized(graph, changes, "tail")


def _resized(graph: Graph, changes: dict[int, int], end: str) -> Graph:
    def change(arg: Arg) -> Arg:
        if isinstance(arg, Body):
            return replace(arg, nodes=tuple(map_node(node, change) for node in arg.nodes))
        return Size(changes.get(arg.value, arg.value)) if isinstance(arg, Size) else arg

    def shrink(value: Value) -> Value:
        if isinstance(value, Scalar):
            known = value.symbol and value.text.isdigit() and int(value.text) in changes
            return replace(value, text=str(changes[int(value.text)])) if known else value
        shape = tuple(changes.get(size, size) for size in value.shape)
        # Random indices must stay inside the dimension that they most likely point into.
        low, high = value.bounds
        holder = min((size for size in changes if size > high), default=None)
        if holder is not None and low >= 0 and not value.recorded:
            value = replace(value, bounds=(0, min(high, changes[holder] - 1)))
        if shape == value.shape:
            return value
        crop = (value.crop or end) if value.recorded else ""
        return replace(value, shape=shape, crop=crop, stride=_stride(value, shape))

    values = {name: shrink(value) for name, value in graph.values.items()}
    return replace(graph, nodes=tuple(map_node(n, change) for n in graph.nodes), values=values)


def _stride(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Strides for the new shape with the old order of dimensions, and the old gaps between."""
    if tensor.stride is None:
        return None
    stride, old_span, new_span = list(tensor.stride), 1, 1
    for dim in sorted(range(len(shape)), key=tensor.stride.__getitem__):
        if tensor.stride[dim] and tensor.shape[dim] > 1:
            gap = max(tensor.stride[dim] - old_span, 0)
            stride[dim] = new_span + min(gap, new_span)
            old_span, new_span = tensor.stride[dim] * tensor.shape[dim], stride[dim] * shape[dim]
    return tuple(stride)
