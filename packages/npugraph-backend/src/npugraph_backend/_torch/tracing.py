"""Fake tensors and `make_fx`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import active_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import fake_tensor
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
    statically_known_true,
    sym_eq,
)
from torch.utils._python_dispatch import _disable_current_modes

from .._common.frames import Frame
from .basics import Operator, map_tensors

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


def trace_for_any_size(
    function: Callable[..., Any], examples: list[Any], state: Sequence[Tensor]
) -> tuple[fx.GraphModule, Callable[[list[Any]], bool]]:
    """The sizes of `examples` are symbols. Also gives a test of whether other sizes fit."""
    from torch._dynamo.source import LocalSource

    sizes = ShapeEnv(duck_shape=False)
    mode = fake_tensor.FakeTensorMode(shape_env=sizes, allow_fallback_kernels=True)

    def symbolic(i: int, example: Any) -> Any:
        source = LocalSource(f"input{i}")
        if isinstance(example, Tensor):
            dims = [DimDynamic.DYNAMIC] * example.dim()
            context: Any = StatelessSymbolicContext(dynamic_sizes=dims)
            return mode.from_tensor(example, source=source, symbolic_context=context)
        symbol = sizes.create_symbol(
            example, source, DimDynamic.DYNAMIC, positive=example >= 0 or None
        )
        return sizes.create_symintnode(symbol, hint=example, source=source)

    inputs = [symbolic(i, example) for i, example in enumerate(_at_offset_zero(examples))]
    fakes = [mode.from_tensor(tensor, static_shapes=True) for tensor in state]
    with traceback.preserve_node_meta(), mode, enable_python_dispatcher():
        module = make_fx(function)(*inputs, *fakes)
    code = sizes.produce_guards_expression(inputs, ignore_static=False)
    test: Any = compile(code or "True", "<size guards>", "eval")

    def holds(args: list[Any]) -> bool:
        return bool(sizes.evaluate_guards_expression(test, _at_offset_zero(args)))

    return module, holds


def _at_offset_zero(values: list[Any]) -> list[Any]:
    """A trace does not depend on where a tensor starts in its storage."""
    return [
        value.as_strided(value.shape, value.stride(), 0).detach()
        if isinstance(value, Tensor) and value.storage_offset()
        else value
        for value in values
    ]


def detached(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return]


def with_real_tensors() -> AbstractContextManager[Any]:
    return _disable_current_modes()  # type: ignore[no-any-return]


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
