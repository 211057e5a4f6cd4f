"""Fake tensors and `make_fx`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch._guards import active_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import fake_tensor
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    statically_known_true,
    sym_eq,
)

from .._common.frames import Frame
from .basics import Operator

DEPENDS_ON_DATA = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


def is_fake(tensor: Tensor) -> bool:
    return bool(fake_tensor.is_fake(tensor))


def to_fake(tensor: Tensor) -> Tensor:
    mode: Any = active_fake_mode()
    with disable_proxy_modes_tracing():
        return mode.from_tensor(tensor, static_shapes=True)  # type: ignore[no-any-return]


def note_frame(frame: Frame | None) -> None:
    """The nodes made from now on come from this line."""
    text = f'File "{frame.file}", line {frame.line}, in forward\n' if frame else ""
    traceback.set_stack_trace([text])


def trace_on_fakes(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    with traceback.preserve_node_meta():
        return make_fx(function, tracing_mode="fake")(*inputs)


def is_contiguous(value: Any) -> bool:
    """For all sizes, so that the question adds no guard."""
    return isinstance(value, Tensor) and bool(is_contiguous_or_false(value))


def has_same_strides(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and bool(statically_known_true(sym_eq(a.stride(), b.stride())))


class Mutation(NamedTuple):
    """A call of a custom operator that writes to whole tensors, the `bases`."""

    op: Operator
    bases: list[fx.Node]
    named: dict[str, Any]
    written: dict[str, int | None]  # For each written argument, its base.

    def arguments(self, bases: list[fx.Node]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = self.named | {n: i if i is None else bases[i] for n, i in self.written.items()}
        formals = self.op._schema.arguments
        args = tuple(named.pop(f.name, f.default_value) for f in formals if not f.kwarg_only)
        return args, named


def unwrap_mutation(node: fx.Node) -> Mutation | None:
    op = node.args[0] if node.args else None
    if node.target is not auto_functionalized_v2 or not isinstance(op, Operator):
        return None
    named: dict[str, Any] = dict(node.kwargs)
    bases, written = named.pop("_all_bases"), {}
    for formal in op._schema.arguments:
        if (key := f"_{formal.name}_base_index") in named:
            written[formal.name] = named.pop(key)
    # Other such keys describe views and lists.
    if any(key.startswith("_") for key in named) or "val" not in node.meta:
        return None
    return Mutation(op, list(bases), named, written)


def is_view_form(view: Operator, in_place: Operator) -> bool:
    ours, theirs = ([str(a.type) for a in op._schema.arguments] for op in (view, in_place))
    return bool(view.is_view) and ours == theirs
