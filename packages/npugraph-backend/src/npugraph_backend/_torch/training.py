"""Autograd's engine, optimizers' hooks, and the updates of SGD and Adam as operators."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import _disable_current_modes

from .basics import TorchDispatchMode

# The attributes of a tensor that hold its hooks.
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
GLOBAL_STEP_HOOKS: tuple[dict[int, Any], ...] = (
    optimizers._global_optimizer_pre_hooks,
    optimizers._global_optimizer_post_hooks,
)
_patching = threading.RLock()


def _idle(*_: Any) -> None:
    return None


def has_gradient_hooks(param: Tensor) -> bool:
    """Also on the node that accumulates its gradient, where only adding a hook shows the others."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    with node.register_hook(_idle) as after, node.register_prehook(_idle) as before:
        on_node = any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))
    return on_node or any(getattr(param, name) for name in TENSOR_HOOKS)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Besides the two of `around_optimizer_steps`."""
    return any(getattr(optimizer, name) for name in STEP_HOOKS) or count_global_step_hooks() > 2


def count_global_step_hooks() -> int:
    return sum(map(len, GLOBAL_STEP_HOOKS))


@contextmanager
def around_optimizer_steps(before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """In this thread only."""
    thread = threading.get_ident()

    def here(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: hook(*args) if threading.get_ident() == thread else None

    with (
        _patching,
        optimizers.register_optimizer_step_pre_hook(here(before)),
        optimizers.register_optimizer_step_post_hook(here(after)),
    ):
        yield


class _AroundOperators(TorchDispatchMode):
    def __init__(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._context = context

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._context(), torch._C.DisableTorchFunction():
            return op(*args, **(kwargs or {}))


@contextmanager
def around_backward(
    python: Callable[[], AbstractContextManager[Any]],
    operators: Callable[[], AbstractContextManager[Any]],
) -> Iterator[None]:
    """Run this thread's backward passes in the context `python`, and their operators in the other.

    A function mode is off inside the `backward` that it handles, and so would miss custom
    functions, hooks and recomputation.
    """
    thread = threading.get_ident()

    def run(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        with _AroundOperators(operators), python():
            return original(*args, **kwargs)

    with _patching, torch.autograd.set_multithreading_enabled(False):
        original = torch.autograd._engine_run_backward
        torch.autograd._engine_run_backward = run
        try:
            yield
        finally:
            torch.autograd._engine_run_backward = original


@contextmanager
def without_onednn() -> Iterator[None]:
    """Its LSTM keeps what the backward needs only in grad mode, and a replay is not in that."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def count_steps(steps: list[Tensor]) -> None:
    torch._foreach_add_(steps, 1)


def _gradients(
    params: list[Tensor], grads: list[Tensor], decay: Tensor | None, maximize: bool
) -> list[Tensor]:
    grads = list(torch._foreach_neg(grads)) if maximize else grads
    if decay is not None:
        grads = list(torch._foreach_add(grads, torch._foreach_mul(params, decay)))
    return grads


def _sgd(
    params: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    settings: Tensor,
    decays: bool,
    nesterov: bool,
    maximize: bool,
) -> None:
    lr, decay, momentum, share = settings.unbind()
    grads = _gradients(params, grads, decay if decays else None, maximize)
    if momenta:
        torch._foreach_mul_(momenta, momentum)
        torch._foreach_add_(momenta, torch._foreach_mul(grads, share))
        ahead = torch._foreach_add(grads, torch._foreach_mul(momenta, momentum)) if nesterov else ()
        grads = list(ahead) or momenta
    torch._foreach_sub_(params, torch._foreach_mul(grads, lr))


def _adam(
    params: list[Tensor],
    grads: list[Tensor],
    averages: list[Tensor],
    squares: list[Tensor],
    largest: list[Tensor],
    steps: list[Tensor],
    settings: Tensor,
    decays: bool,
    shrinks: bool,
    maximize: bool,
) -> None:
    lr, decay, beta1, beta2, share1, share2, log1, log2, eps = settings.unbind()
    grads = _gradients(params, grads, decay if decays else None, maximize)
    count_steps(steps)
    if shrinks:
        torch._foreach_mul_(params, 1 - lr * decay)
    torch._foreach_mul_(averages, beta1)
    torch._foreach_add_(averages, torch._foreach_mul(grads, share1))
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, torch._foreach_mul(grads, share2), grads)
    if largest:
        torch._foreach_maximum_(largest, squares)
    counts = torch.stack(steps).to(settings.dtype)
    divisors = torch._foreach_sqrt(largest or squares)
    torch._foreach_div_(divisors, (-torch.expm1(counts * log2)).sqrt().unbind())
    torch._foreach_add_(divisors, [eps] * len(divisors))
    changes = torch._foreach_div(averages, divisors)
    torch._foreach_mul_(changes, (lr / torch.expm1(counts * log1)).unbind())
    torch._foreach_add_(params, changes)


_library = torch.library.Library("npugraph", "FRAGMENT")


def _define(schema: str, function: Callable[..., None]) -> Any:
    name = _library.define(f"{schema} -> ()")
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"npugraph::{name}", lambda *args: None, lib=_library)
    return getattr(torch.ops.npugraph, name).default


sgd = _define(
    "sgd(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] momenta, Tensor settings, bool decays, "
    "bool nesterov, bool maximize)",
    _sgd,
)
adam = _define(
    "adam(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] averages, Tensor(c!)[] squares, "
    "Tensor(d!)[] largest, Tensor(e!)[] steps, Tensor settings, bool decays, bool shrinks, "
    "bool maximize)",
    _adam,
)
