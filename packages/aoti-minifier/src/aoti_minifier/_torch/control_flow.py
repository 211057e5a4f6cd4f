"""Rewrites the operators that call bodies, such as `cond`, for eager mode or for Dynamo."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx


def _call_body(body: Any, *operands: Any, **options: Any) -> Any:
    return body(*operands)


def _call_region(body: Any, name: str, *operands: Any) -> Any:
    return body(*operands)


def _python_cond(condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
    return then(*operands) if condition else otherwise(*operands)


def _python_while(more: Any, body: Any, carried: Any, given: Any, **options: Any) -> Any:
    while more(*carried, *given):
        carried = body(*carried, *given)
    return tuple(carried)


def _public_while(more: Any, body: Any, carried: Any, given: Any, **options: Any) -> Any:
    return torch.while_loop(
        lambda *state: more(*state, *given), lambda *state: body(*state, *given), tuple(carried)
    )


def _public_region(body: Any, name: str, *operands: Any) -> Any:
    return body.region(body, *operands)


def _public_autocast(
    device: str, dtype: Any, enabled: bool, cache: Any, body: Any, *operands: Any
) -> Any:
    with torch.autocast(device, dtype, enabled):
        return body(*operands)


def _public_grad_mode(enabled: bool, body: Any, *operands: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*operands)


Rewrites = Mapping[str, Callable[..., Any]]
# Torch's own versions trace their bodies even in eager mode, so they could share a fault.
AS_PYTHON: Rewrites = {
    "cond": _python_cond,
    "while_loop": _python_while,
    "invoke_subgraph": _call_region,
    "tag_activation_checkpoint": _call_body,
}
# Dynamo cannot trace the form in which it writes these itself.
AS_PUBLIC_CALLS: Rewrites = {
    "while_loop": _public_while,
    "invoke_subgraph": _public_region,
    "wrap_with_autocast": _public_autocast,
    "wrap_with_set_grad_enabled": _public_grad_mode,
}


def rewritten(module: fx.GraphModule, rewrites: Rewrites) -> fx.GraphModule:
    """A copy of the module and its bodies, which shares only their tensors."""
    own = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, child in own.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(own, name, rewritten(child, rewrites))
    for node in own.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            node.target = rewrites.get(node.target.__name__, node.target)
        if node.target is _public_region:
            body = own.get_submodule(node.args[0].target)
            if not hasattr(body, "region"):
                body.region = torch.compiler.nested_compile_region(type(body).forward)
    own.recompile()
    return own


def with_bodies(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]
