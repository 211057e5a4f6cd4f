"""Fake tensors and `make_fx`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch._guards import active_fake_mode
from torch._subclasses import fake_tensor
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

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


def is_view_form(view: Operator, in_place: Operator) -> bool:
    ours, theirs = ([str(a.type) for a in op._schema.arguments] for op in (view, in_place))
    return bool(view.is_view) and ours == theirs
