"""What the checker asks of Dynamo and of the dispatcher."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch._dynamo import exc
from torch._dynamo.backends import registry
from torch._dynamo.utils import counters

from .basics import is_dispatched, overloads

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def graphs_compiled() -> int:
    return int(counters["stats"]["unique_graphs"])


def compile_error(error: BaseException) -> BaseException | None:
    """The backend's own exception, if `error` was raised while compiling."""
    if isinstance(error, exc.TorchDynamoException):
        inner: BaseException | None = getattr(error, "inner_exception", None)
        return inner or error
    # AOTAutograd compiles a backward when it first runs, and passes an error on as it is.
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return error if "_wrapped_bw_compiler" in callers else None


def registered(name: str) -> Callable[..., Any] | None:
    try:
        return registry.lookup_backend(name)  # type: ignore[no-any-return]
    except exc.InvalidBackend:
        return None


def reduce_operator(value: object) -> Any:
    """How to pickle one of torch's operators, which cannot do so itself."""
    if isinstance(value, torch._ops.HigherOrderOperator):
        return _operator, (f"higher_order.{value.name()}",)
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _operator, (str(value),)
    if isinstance(value, torch._ops._OpNamespace):
        return _operator, (value.name,)
    return NotImplemented


def _operator(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


def is_composite(name: str) -> bool:
    """Whether this ATen operator only calls others."""
    known = [op for op in overloads(getattr(torch.ops.aten, name, None)) if is_dispatched(op)]
    known = [op for op in known if not any(a.is_out for a in op._schema.arguments)]
    return bool(known) and all(op.has_kernel_for_dispatch_key(_COMPOSITE) for op in known)


def computes(name: str) -> bool:
    """Whether this ATen operator does more than allocate, or make a view."""
    is_view = any(op.is_view for op in overloads(getattr(torch.ops.aten, name, None)))
    return not (
        is_view or "empty" in name or name.endswith(("_view", "resize_", "strided_", "set_"))
    )
