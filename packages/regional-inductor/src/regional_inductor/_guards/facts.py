"""The functions that guards' expressions may call, to learn about tensors and torch's state."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx.traceback
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards, dict_version
from torch._dynamo.guards import _get_closure_vars
from torch._functorch._aot_autograd.utils import saved_tensors_hooks_are_inlineable
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

# Sizes or strides, with None for those that may be anything.
Pattern = Sequence[int | None]

# A number that changes whenever the dict does.
version_of: Callable[[dict[Any, Any]], int] = dict_version


def namespace() -> dict[str, Any]:
    """Saved files use these names."""
    return {
        **SYMPY_INTERP,
        **_get_closure_vars(),
        "__builtins__": builtins,
        "tensor": tensor,
        "distinct": lambda *tensors: len(set(map(id, tensors))) == len(tensors),
        "changed_state": _changed_state,
        "function_modes": torch._C._len_torch_function_stack,
        "is_annotating": lambda: bool(torch.fx.traceback.current_meta.get("custom")),
        "traces_saved_tensor_hooks": _traces_saved_tensor_hooks,
    }


def tensor(value: Any, sizes: Pattern, strides: Pattern) -> str:
    """All that compiled code assumes about a tensor."""
    if not isinstance(value, torch.Tensor):
        return f"type {type(value).__qualname__}"
    keys = torch._C._dispatch_keys(value) | torch._C._dispatch_tls_local_include_set()
    facts = {
        "type": type(value).__qualname__,
        "dtype": value.dtype,
        "device": value.device,
        "requires_grad": value.requires_grad,
        "dispatch": keys - torch._C._dispatch_tls_local_exclude_set(),
    }
    if value.layout == torch.strided and not value.is_nested:
        facts |= {"size": _fixed(value.shape, sizes), "stride": _fixed(value.stride(), strides)}
    return "; ".join(f"{name} {fact}" for name, fact in facts.items())


def _fixed(numbers: Sequence[int], pattern: Pattern) -> str:
    free = {at for at, wanted in enumerate(pattern) if wanted is None}
    return f"({', '.join('any' if at in free else str(n) for at, n in enumerate(numbers))})"


def tensor_check(
    examples: Sequence[torch.Tensor], patterns: Sequence[Sequence[Pattern]]
) -> Callable[..., bool]:
    """A quick test that `tensor` says the same of others, and that they are distinct."""
    sizes: Any
    strides: Any
    sizes, strides = ([list(pair[side]) for pair in patterns] for side in (0, 1))
    guards = TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _state_guard(state: str) -> Any:
    guard: Any = GlobalStateGuard.__new__(GlobalStateGuard)
    guard.__setstate__(state)
    return guard


def _changed_state(state: str) -> str:
    """Which of grad mode, autocast, the number of threads and the like are not as in `state`."""
    guard = _state_guard(state)
    return "" if guard.check() else guard.reason() or "a setting"


def _traces_saved_tensor_hooks() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and bool(saved_tensors_hooks_are_inlineable(hooks))
