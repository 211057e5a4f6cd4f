"""Private names that are cheap to import."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._library.fake_class_registry import FakeScriptObject
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental._backward_state import BackwardState
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

__all__ = ["INTERNAL_TYPES", "Operator", "OperatorPacket", "default_tolerances", "pytree"]

Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket
INTERNAL_TYPES = (BackwardState, FakeScriptObject, torch.ScriptObject)


def autocast_off() -> AbstractContextManager[None]:
    """For all device types at once."""
    return torch._C._DisableAutocast()  # type: ignore[no-any-return]


def autocast_device_types() -> list[str]:
    names = ["cpu", "cuda", "xpu", "mps", "hpu", "xla", "ipu", "mtia", "maia"]
    names.append(torch._C._get_privateuse1_backend_name())
    return [name for name in dict.fromkeys(names) if torch.amp.is_autocast_available(name)]


def is_opaque(value: object) -> bool:
    """Whether the user has registered its class with torch, to be passed through graphs."""
    from torch._library import opaque_object

    for name in ("is_custom_class", "is_opaque_type"):
        if test := getattr(opaque_object, name, None):
            return bool(test(type(value)))
    return False


def overloads(target: object) -> list[Operator]:
    if isinstance(target, OperatorPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, Operator) else []


def result_count(op: Operator) -> int:
    return len(op._schema.returns)


def same_module(one: torch.nn.Module, other: torch.nn.Module) -> bool:
    """Export traces a stand-in for a module, which shares its table of buffers."""
    return one._buffers is other._buffers


def tracing_node(value: object) -> torch.fx.Node | None:
    """The node that stands for a tensor in the graph that is being traced."""
    from torch.fx.experimental import proxy_tensor

    if isinstance(value, FunctionalTensor):
        value = value.from_functional()
    mode = proxy_tensor.get_proxy_mode()
    if mode is None or not isinstance(value, torch.Tensor):
        return None
    slot: Any = proxy_tensor.get_proxy_slot(value, mode.tracer, None)
    node: torch.fx.Node | None = slot and slot.proxy.node
    return node


def has_plain_signature(gm: torch.fx.GraphModule) -> bool:
    """Whether calling it only runs its graph, on one argument for each placeholder."""
    hooks = gm._forward_hooks or gm._forward_pre_hooks or "forward" in vars(gm)
    return type(gm.graph._codegen) is torch.fx.graph.CodeGen and not hooks


def is_token_input(node: torch.fx.Node) -> bool:
    return type(node.meta.get("desc")).__name__ in ("ForwardTokenAOTInput", "BackwardTokenAOTInput")


def is_dispatched(op: Operator) -> bool:
    """False for the overloads that only TorchScript has."""
    return bool(torch._C._dispatch_has_kernel(op.name()))
