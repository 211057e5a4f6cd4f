"""What the nodes of a graph hold, and the check that a compiled piece returns exactly that."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._torch import autograd, basics
from ..calling import Boxed, normalize_as_list
from ..structures import get_symint_hints

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def value_of(argument: object) -> Any:
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def is_symbolic(value: object) -> bool:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return any(isinstance(size, SYMBOLIC) for size in sizes)
    return isinstance(value, SYMBOLIC)


def is_bookkeeping(node: fx.Node) -> bool:
    """Whether it only works on sizes, or asserts something of them."""
    if node.target in (torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int):
        return True
    numbers = (*SYMBOLIC, int, float, type(None))
    values = map(value_of, (node, *node.all_input_nodes))
    return (
        node.op == "call_function"
        and all(isinstance(value, numbers) for value in values)
        and all("val" in source.meta for source in node.all_input_nodes)
        and (
            not isinstance(node.target, basics.Operator)
            or "assert" in str(node.target)
            or "sym_" in str(node.target)
        )
    )


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and is_view(node.args[0])
    return isinstance(node.target, basics.Operator) and node.target.is_view


def call_boxed(graph: fx.Graph, function: Boxed, args: Sequence[Any]) -> fx.Node:
    """In two statements, so that the graph's own variables are dropped before the call."""
    return graph.call_function(function, (graph.call_function(list, (list(args),)),))


def conforming(compiled: Boxed, outputs: Sequence[object]) -> Boxed:
    """Give the results the strides that the rest of the graph was traced with, or it may misread.

    With fixed shapes, a compiler whose first results need no change is not checked again.
    """
    expected = [(str(output), value_of(output)) for output in outputs]
    checks = [
        (index, name, _Layout(value))
        for index, (name, value) in enumerate(expected)
        if isinstance(value, torch.Tensor)
    ]
    count, is_static = len(expected), not any(is_symbolic(value) for _, value in expected)
    trusted = False

    def run_compiled(args: list[Any]) -> Any:
        nonlocal trusted
        results = compiled(args)
        if trusted:
            return results
        is_sequence = isinstance(results, list | tuple)
        given = [] if results is None and not count else normalize_as_list(results)
        if len(given) != count:
            raise RuntimeError(f"the compiled graph returned {len(given)} values, not {count}")
        fixed = list(given)
        for index, name, layout in checks:
            fixed[index] = layout.impose(given[index], name)
        trusted = is_static and is_sequence and all(map(operator.is_, given, fixed))
        return fixed

    return run_compiled


class _Layout:
    def __init__(self, value: torch.Tensor) -> None:
        self._dtype, self._device = value.dtype, value.device
        self._shape = [size if isinstance(size, int) else None for size in value.shape]
        self._order: list[int] | None = None
        if autograd.is_dense(value) and not is_symbolic(value.storage_offset()):
            strides = get_symint_hints(value.stride())
            dims = range(value.dim())
            self._order = [*dims] if None in strides else sorted(dims, key=lambda d: -strides[d])

    def impose(self, result: object, name: str) -> torch.Tensor:
        if not (
            isinstance(result, torch.Tensor)
            and (result.dtype, result.device) == (self._dtype, self._device)
            and result.dim() == len(self._shape)
            and all(
                size in (None, got) for size, got in zip(self._shape, result.shape, strict=True)
            )
        ):
            found = f"a {type(result).__name__}"
            if isinstance(result, torch.Tensor):
                found = f"{result.dtype} {list(result.shape)} on {result.device}"
            wanted = f"{self._dtype} {self._shape} on {self._device}"
            raise RuntimeError(f"the compiled graph returned {found} for {name}, not {wanted}")
        if self._order is None:
            return result
        if result.permute(self._order).is_contiguous() and not result.storage_offset():
            return result
        like = {"dtype": result.dtype, "device": result.device}
        return torch.empty_permuted(result.shape, self._order, **like).copy_(result)  # type: ignore[arg-type]
