"""A program as plain data, which the search edits without importing torch.

Tensors stay on disk, and everything that the search does not look into is Python source.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class Ref(Struct, frozen=True, tag=True, omit_defaults=True):
    name: str
    optional: bool = False  # the operator also takes None here


class Code(Struct, frozen=True, tag=True):
    text: str


class Items(Struct, frozen=True, tag=True):
    items: tuple[Arg, ...]


class Size(Struct, frozen=True, tag=True):
    """A number in a shape argument, which must follow when shapes shrink."""

    value: int


class Body(Struct, frozen=True, tag=True):
    """A function handed to an operator such as `cond`."""

    name: str
    parameters: tuple[str, ...]
    nodes: tuple[Node, ...]
    returns: Arg


Arg = Ref | Code | Items | Size | Body


class Node(Struct, frozen=True, omit_defaults=True):
    name: str
    op: str  # as torch prints it: aten.relu.default
    call: str  # source, with {args} for all arguments, or {0}, {1} and {rest} for some
    args: tuple[Arg, ...] = ()
    kwargs: tuple[tuple[str, Arg], ...] = ()
    results: tuple[str, ...] = ()  # "_" stands for an unused one
    unpack: bool = False
    mutates: bool = False
    autocast: str = ""  # arguments of the enclosing torch.autocast
    source: str = ""  # the user's line
    no_grad: bool = False


class Tensor(Struct, frozen=True, tag=True, omit_defaults=True):
    dtype: str
    shape: tuple[int, ...]
    device: str = "cpu"
    stride: tuple[int, ...] | None = None  # None if contiguous
    offset: int = 0
    symbols: tuple[str, ...] = ()  # for each dimension its expression, or "" if it is static
    role: Literal["input", "parameter", "buffer", "constant"] = "input"
    # The elements come from `literal`, or else from `file`, or else they are random.
    literal: str = ""
    file: str = ""
    crop: Literal["", "head", "tail"] = ""  # the end of the stored elements that fills `shape`
    bounds: tuple[int, int] = (0, 0)  # of integer elements, inclusive
    requires_grad: bool = False
    traced: tuple[int, ...] = ()  # the shape with which it is compiled, if it runs with another

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def traced_shape(self) -> tuple[int, ...]:
        """Static dimensions follow `shape` as that shrinks."""
        if not (self.traced and self.symbols):
            return self.shape
        sizes = zip(self.symbols, self.traced, self.shape, strict=True)
        return tuple(traced if symbol else size for symbol, traced, size in sizes)

    @property
    def recorded(self) -> bool:
        return bool(self.literal or self.file)

    @property
    def strided(self) -> bool:
        return self.stride is not None or self.offset != 0


class Scalar(Struct, frozen=True, tag=True, omit_defaults=True):
    text: str
    symbol: str = ""


Value = Tensor | Scalar


class Graph(Struct, frozen=True):
    """Nodes in order. A name that they use and do not define is an input or a weight."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    values: dict[str, Value]
    ranges: dict[str, tuple[int, int | None]] = {}  # of the dynamic dimensions, by expression

    def free_names(self) -> list[str]:
        defined = set(results(self.nodes))
        used = [*(name for node in self.nodes for name in uses(node)), *self.outputs]
        return [name for name in dict.fromkeys(used) if name not in defined]

    def tensor(self, name: str) -> Tensor | None:
        value = self.values.get(name)
        return value if isinstance(value, Tensor) else None

    def inputs(self) -> dict[str, Tensor]:
        """The tensors that come from outside, weights included."""
        return {name: value for name in self.free_names() if (value := self.tensor(name))}

    def files(self) -> set[str]:
        return {t.file for t in self.inputs().values() if t.file and not t.literal}

    def size(self) -> int:
        """The number of operators, those in bodies included."""
        return len(self.ops())

    def ops(self) -> list[str]:
        """The operators in order. Those of a body count once, however often it is called."""
        return list({node.name: node.op for node in walk(self.nodes)}.values())

    def with_values(self, changes: dict[str, Tensor] | dict[str, Value]) -> Graph:
        return replace(self, values={**self.values, **changes})


def leaves(args: Iterable[Arg]) -> Iterator[Arg]:
    for arg in args:
        if isinstance(arg, Items):
            yield from leaves(arg.items)
        else:
            yield arg


def arguments(node: Node) -> list[Arg]:
    return list(leaves([*node.args, *(arg for _, arg in node.kwargs)]))


def uses(node: Node) -> list[str]:
    return [arg.name for arg in arguments(node) if isinstance(arg, Ref)]


def bodies(node: Node) -> list[Body]:
    return [arg for arg in arguments(node) if isinstance(arg, Body)]


def results(nodes: Iterable[Node]) -> list[str]:
    return [name for node in nodes for name in node.results if name != "_"]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        for body in bodies(node):
            yield from walk(body.nodes)
        yield node


def map_arg(arg: Arg, change: Callable[[Arg], Arg]) -> Arg:
    if isinstance(arg, Items):
        return Items(tuple(map_arg(item, change) for item in arg.items))
    return change(arg)


def map_node(node: Node, change: Callable[[Arg], Arg]) -> Node:
    return replace(
        node,
        args=tuple(map_arg(arg, change) for arg in node.args),
        kwargs=tuple((key, map_arg(arg, change)) for key, arg in node.kwargs),
    )
