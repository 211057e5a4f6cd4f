"""A tape: calls on views of numbered buffers. Views cost nothing at replay; they are addresses."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..._analysis.layouts import span, view_of
from ..._analysis.operators import uses_whole_storage, written_arguments
from ..._torch.basics import Operator, leaves, schema_of


@dataclass(frozen=True, slots=True)
class View:
    buffer: int
    offset: int  # In bytes.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, buffer: int, offset: int = 0) -> View:
        return cls(buffer, offset, tensor.dtype, tuple(tensor.shape), tensor.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return all(
            size == 1 or self.strides[i] == math.prod(self.shape[i + 1 :])
            for i, size in enumerate(self.shape)
        )

    def strides_as(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Its strides when it is broadcast to `shape`."""
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(self.shape)) + tuple(own)

    def tensor(self, base: Tensor) -> Tensor:
        return view_of(base, self.offset, self.dtype, self.shape, self.strides)


def map_views(function: Callable[[View], Any], value: Any) -> Any:
    if isinstance(value, View):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_views(function, item) for item in value]
    if isinstance(value, dict):
        return {name: map_views(function, item) for name, item in value.items()}
    return value


def buffers_in(value: Any) -> list[int]:
    return [leaf.buffer for leaf in leaves(value) if isinstance(leaf, View)]


@dataclass
class Buffer:
    kind: Literal["input", "captured", "constant", "made"]
    # None if the tensor that it was made for does not start its storage: torch must allocate it.
    nbytes: int | None = None
    tensor: Tensor | None = None


@dataclass
class Call:
    """A call of torch's. `results` has the new tensors that it returns, and None for the rest."""

    op: Operator
    named: dict[str, Any]
    results: list[View | None]

    @property
    def written(self) -> list[int]:
        return buffers_in(written_arguments(self.op, self.named))

    @property
    def buffers(self) -> list[int]:
        return buffers_in([self.named, self.results])

    def moved(self, move: Callable[[View], View]) -> Call:
        return Call(self.op, map_views(move, self.named), map_views(move, self.results))

    def split(self, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """`named` as the arguments of a call in Python."""
        formals = schema_of(self.op).arguments
        return (
            [named[formal.name] for formal in formals if not formal.kwarg_only],
            {formal.name: named[formal.name] for formal in formals if formal.kwarg_only},
        )


@dataclass
class Kernel:
    """A call of a kernel in kernels.cpp."""

    kernel: str
    operands: list[View | None]
    ints: list[int]
    floats: list[float] = field(default_factory=list)

    @property
    def buffers(self) -> list[int]:
        return buffers_in(self.operands)

    def moved(self, move: Callable[[View], View]) -> Kernel:
        return replace(self, operands=map_views(move, self.operands))


@dataclass
class Input:
    view: View | None
    value: Any = None  # What it must equal, if it is no tensor.
    storage_offset: int = -1  # Negative for any.
    written: bool = False
    address: int = 0  # In the call that was recorded.
    # Viewed as a wider dtype, its offset in bytes must leave this remainder.
    alignment: int = 1
    remainder: int = 0

    @property
    def nbytes(self) -> int:
        """From its first element to the end of its last."""
        return (
            span(self.view.shape, self.view.strides) * self.view.dtype.itemsize if self.view else 0
        )


@dataclass
class Output:
    view: View | None = None
    value: Any = None
    same_as_input: int = -1
    same_as_output: int = -1
    alias_of: int = -1  # An earlier output in the same buffer.


@dataclass
class Tape:
    """Buffer i is that of input i."""

    inputs: list[Input] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    def add(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def constant(self, tensor: Tensor) -> View:
        return View.of(tensor, self.add(Buffer("constant", tensor=tensor)))

    def escaping(self) -> set[int]:
        """The buffers that need a storage of their own.

        Outputs, and what others' operators get to see, may outlive a call. An operator that uses
        its argument's whole storage would otherwise reach the whole arena.
        """
        whole = [call.named.get("self") for call in self.calls if uses_whole_storage(call.op)]
        foreign = (call.buffers for call in self.calls if call.op.namespace != "aten")
        return set(buffers_in([whole, [output.view for output in self.outputs]])).union(*foreign)
