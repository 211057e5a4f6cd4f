"""Where AOTAutograd, left to itself, does not compute what eager computes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._functorch import config
from torch._prims_common import clone_preserve_strides
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from .basics import autocast_off

Boxed = Callable[[list[Any]], Any]
Compile = Callable[[fx.GraphModule, Any], Boxed]
aten = torch.ops.aten


def backward_traced_without_autocast() -> AbstractContextManager[Any]:
    """By default the forward's autocast also covers the backward of regions that switch it off."""
    if config.backward_pass_autocast != "same_as_forward":  # The user has chosen.
        return nullcontext()
    return config.patch(backward_pass_autocast="off")  # type: ignore[attr-defined,no-any-return]


def without_autocast(compile_backward: Compile) -> Compile:
    """A backward has its casts. Torch shields it from autocast only if the forward ran in one."""

    def compile(gm: fx.GraphModule, example_inputs: Any) -> Boxed:
        with autocast_off():
            compiled = compile_backward(gm, example_inputs)

        def run(args: list[Any]) -> Any:
            if not torch._C._is_any_autocast_enabled():
                return compiled(args)
            with autocast_off():
                return compiled(args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile


def copying_overwritten_inputs(compile_forward: Compile) -> Compile:
    """A partitioner may save an input, or a view of one, that AOTAutograd then writes to."""

    def compile(gm: fx.GraphModule, example_inputs: Any) -> Boxed:
        positions = _saved_and_overwritten(gm.graph)
        compiled = compile_forward(gm, example_inputs)
        if not positions:
            return compiled

        def run(args: list[Any]) -> Any:
            results = list(compiled(args))
            for position in positions:
                results[position] = clone_preserve_strides(results[position])
            return results

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile


def keep_clones_of_inputs(joint: fx.Graph) -> None:
    """A program clones an input in order to write to it later, perhaps outside this graph."""
    inputs = {_storage(node) for node in joint.find_nodes(op="placeholder")} - {None}
    for node in joint.find_nodes(op="call_function", target=aten.clone.default):
        if node.meta.get("partitioner_tag") != "is_backward" and _storage(node.args[0]) in inputs:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def with_true_logsumexp(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Torch's decomposition of attention on a CPU is made for inference.

    Its second result is the attention weights, which the backward takes for their logsumexp.
    """
    op = aten._scaled_dot_product_flash_attention_for_cpu.default
    if op not in table or table[op] is not decomposition_table.get(op):
        return table

    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        attn_mask: torch.Tensor | None = None,
        scale: float | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        given = {"attn_mask": attn_mask, "scale": scale}
        result, _ = table[op](query, key, value, dropout_p, is_causal, **given)
        wide = torch.promote_types(query.dtype, torch.float32)
        keys = key.to(wide).repeat_interleave(query.shape[1] // key.shape[1], 1)
        scores = query.to(wide) @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if attn_mask is not None:
            scores = scores + attn_mask
        if is_causal:
            future = torch.ones_like(scores, dtype=torch.bool).triu(1)
            scores = scores.masked_fill(future, -torch.inf)
        sums = scores.logsumexp(-1)
        # As the kernel gives it: 0 for a row that is all masked, and with the heads innermost.
        return result, sums.masked_fill(sums == -torch.inf, 0).mT.contiguous().mT

    return {**table, op: attention}


def check_one_hot_classes(gm: fx.GraphModule) -> None:
    """Some versions of torch trace `one_hot` to a row of zeros for a class that is out of range."""
    for module in gm.modules():
        if isinstance(module, fx.GraphModule):
            targets = (torch.nn.functional.one_hot, aten.one_hot, aten.one_hot.default)
            nodes = [node for node in module.graph.nodes if node.target in targets]
            if nodes and not _one_hot_is_checked():
                for node in nodes:
                    node.target = _checked_one_hot
                module.recompile()


def _checked_one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    result = torch.nn.functional.one_hot(input, num_classes)
    in_range = ((input >= 0) & (input < result.shape[-1])).all()
    aten._assert_async.msg(in_range, "one_hot: Class values must be from 0 to num_classes - 1.")
    return result


@cache
def _one_hot_is_checked() -> bool:
    from torch.fx.experimental.proxy_tensor import make_fx

    with _disable_current_modes(), torch._guards.tracing(None), FakeTensorMode():
        classes = torch.zeros(1, dtype=torch.int64)
        gm = make_fx(lambda classes: torch.nn.functional.one_hot(classes, 2))(classes)
    return any(node.target is aten._assert_async.msg for node in gm.graph.nodes)


def _saved_and_overwritten(forward: fx.Graph) -> list[int]:
    output = forward.output_node()
    roles = [whole(role) for role in output.meta["desc"]]
    written = [whole(role.mutated_input) for role in roles if _is(role, "InputMutation")]
    inputs = forward.find_nodes(op="placeholder")
    storages = {_storage(node) for node in inputs if whole(node.meta.get("desc")) in written}
    results: Any = output.args[0]
    return [
        position
        for position, (role, result) in enumerate(zip(roles, results, strict=False))
        if _is(role, "SavedForBackwards") and _storage(result) in storages - {None}
    ]


def _is(role: object, kind: str) -> bool:
    return type(role).__name__.startswith(kind)


def whole(role: Any) -> Any:
    """For a part of a tensor subclass, the role of the whole tensor."""
    while _is(role, "SubclassGetAttr"):
        role = role.base
    return role


def _storage(node: object) -> StorageWeakRef | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None
