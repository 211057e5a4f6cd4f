"""Inputs and buffers that a traced function changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import _graphs
from ._torch import basics

__all__ = [
    "contain_metadata_mutation_ops",
    "maybe_to_fresh_input",
    "register_buffer_assignment_hook",
    "root_module_when_exporting_non_strict",
]


def maybe_to_fresh_input(idx: int, t: Any, meta: Any) -> Any:
    """What to pass for input `idx`, so that autograd still sees `t` as it was before the call.

    That is a clone if the function overwrites an input that needs a gradient, a view if it only
    changes its shape, and else `t`. `meta` is AOTAutograd's `ViewAndMutationMeta`.
    """
    if not isinstance(t, torch.Tensor) or idx not in meta.mutated_inp_runtime_indices:
        return t
    use = meta.input_info[idx]
    if use.mutates_data and use.requires_grad:
        return t.clone()
    return t.view(t.shape) if use.mutates_metadata else t


def contain_metadata_mutation_ops(module: nn.Module) -> bool:
    """Whether a graph or a subgraph changes a tensor's shape or strides in place, as `t_` does."""
    for gm in _graphs.graph_modules(module):
        for node in gm.graph.nodes:
            target = node.target if node.op == "call_function" else None
            if node.op == "call_method" and not str(node.target).startswith("_"):
                target = getattr(torch.ops.aten, str(node.target), None)
            if any(torch.Tag.inplace_view in op.tags for op in basics.overloads(target)):
                return True
    return False


def register_buffer_assignment_hook(
    mod: nn.Module, assigned_buffers: dict[str, str]
) -> RemovableHandle:
    """While tracing, note which node each `mod.buffer = value` assigns, by the buffer's name.

    A buffer that is set to None, or to a tensor from outside the trace, has no entry. The hook is
    global: remove it through the handle, which also works in a `with` statement.
    """

    def note(module: nn.Module, name: str, value: torch.Tensor | None) -> None:
        if not basics.same_module(module, mod):
            return
        if node := basics.tracing_node(value):
            assigned_buffers[name] = node.name
        else:
            assigned_buffers.pop(name, None)

    return nn.modules.module.register_module_buffer_registration_hook(note)


def root_module_when_exporting_non_strict(flat_fn: Callable[..., Any]) -> nn.Module | None:
    """The user's module, if `flat_fn` is what a non-strict export hands to AOTAutograd."""
    root = getattr(getattr(flat_fn, "_orig_mod", None), "_export_root", None)
    return root if isinstance(root, nn.Module) else None
