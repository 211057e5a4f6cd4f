"""Tensors, operators, containers and modes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as Operator
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["Operator", "TorchDispatchMode"]

flatten: Callable[..., tuple[list[Any], Any]] = _pytree.tree_flatten
unflatten: Callable[[Sequence[Any], Any], Any] = _pytree.tree_unflatten
copy_all: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_INTERNALS = {name for name in vars(nn.Module()) if name.startswith("_")}
assert_in_graph: Callable[[Tensor, str], None] = torch.ops.aten._assert_async.msg
is_all_true = torch._is_all_true
_any_autocast = torch._C._is_any_autocast_enabled


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, value)


def leaf_paths(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    return [
        name + _pytree.keystr(path)
        for name, group in (("args", args), ("kwargs", kwargs))
        for path, _ in _pytree.tree_flatten_with_path(group)[0]
    ]


def schema_of(op: Operator) -> Any:
    return op._schema


def has_kernel(op: Operator, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


@cache
def out_form(op: Operator) -> Operator | None:
    """The overload that writes to `out`, if it has a CPU kernel of its own and so saves a copy."""
    wanted = [(formal.name, str(formal.type)) for formal in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        other: Operator = getattr(op.overloadpacket, name)
        formals = [(formal.name, str(formal.type)) for formal in other._schema.arguments]
        if formals == [*wanted, ("out", "Tensor")] and has_kernel(other, "CPU"):
            return other
    return None


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_dense_kind(tensor: Tensor) -> bool:
    """Whether sizes, strides and memory say all about the tensor, which may be fake."""
    return tensor.layout == torch.strided and not (
        tensor.is_nested
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor._is_zerotensor()
    )


def is_plain(tensor: Tensor) -> bool:
    if type(tensor) is nn.Parameter and tensor.is_floating_point():  # Most inputs of most calls.
        return tensor.layout is torch.strided and not tensor.is_nested
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and is_dense_kind(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_data_dependent(values: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbolic = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    return any(free_unbacked_symbols(v) for v in leaves(values) if isinstance(v, symbolic))


def kernel_settings() -> object:
    """The global settings that kernels read when they run, and that no graph holds."""
    precision = torch._C._get_fp32_precision_getter  # type: ignore[attr-defined]
    return (
        [precision(library, op) for library in ("cuda", "mkldnn") for op in ("matmul", "conv")],
        torch.are_deterministic_algorithms_enabled(),
    )


def ambient_modes() -> object:
    """The global settings that change which operators a function calls."""
    if not _any_autocast():
        return torch.get_default_dtype()
    devices = ("cpu", "cuda", torch._C._get_privateuse1_backend_name())  # Those with a driver.
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in devices]
    return torch.get_default_dtype(), *casts


@contextmanager
def plain_execution() -> Iterator[None]:
    """A traced graph has its casts and its backward spelled out already."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextmanager
def with_lazy_views() -> Iterator[None]:
    """Under a dispatch mode a kernel's inner calls would ignore conjugate and negative views."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
        yield


@contextmanager
def normal_tensors() -> Iterator[None]:
    """Tensors made here can be written to both inside and outside `inference_mode`."""
    with torch.inference_mode(False), plain_execution():
        yield
