"""Which calls the kernels of kernels.cpp can do, and with what sizes and strides.

They are for small tensors, where torch spends longer on preparing a kernel than in it. Each rule
returns None for what it does not cover, and then torch's operator is called.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..._torch.basics import Operator, leaves
from .tape import Call, Kernel, Tape, View

aten = torch.ops.aten

# Above these, torch's kernels and its threads do better.
_MOST_ELEMENTS = 1 << 16
_MOST_MULTIPLICATIONS = 1 << 22
_MOST_SUMMANDS = 512  # A longer plain sum would be less exact than torch's cascade.

Rule = Callable[[Call, Tape], list[Kernel] | None]
_RULES: dict[Operator, Rule] = {}


def kernels_for(call: Call, tape: Tape) -> list[Kernel] | None:
    rule = _RULES.get(call.op)
    views = [leaf for leaf in leaves([call.named, call.results]) if isinstance(leaf, View)]
    if rule is None or any(view.numel == 0 for view in views):
        return None
    if rule not in (_copy, _cat) and any(view.dtype != torch.float32 for view in views):
        return None
    if rule is not _matmul and any(view.numel > _MOST_ELEMENTS for view in views):
        return None
    return rule(call, tape)


def _rule(*ops: Operator) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _target(call: Call) -> View:
    """The result, or the first argument if the operator works in place."""
    return call.results[0] or call.named["self"]  # type: ignore[no-any-return]


def _walk(name: str, views: list[View], scalar: float = 0.0) -> Kernel:
    """Visit the first view in the order of its memory, in as few dimensions as strides allow."""
    shape = views[0].shape
    columns = zip(shape, *(view.strides_as(shape) for view in views), strict=True)
    merged: list[list[int]] = []
    for size, *strides in sorted((c for c in columns if c[0] > 1), key=lambda c: -c[1]):
        if merged and merged[-1][1:] == [size * stride for stride in strides]:
            size *= merged.pop()[0]
        merged.append([size, *strides])
    merged = merged or [[1] * (1 + len(views))]
    return Kernel(name, [*views], [len(merged), *leaves(merged)], [scalar])


def _copying(target: View, source: View) -> Kernel | None:
    if target.dtype != source.dtype or target.dtype.itemsize > 8:
        return None
    return _walk(f"copy{target.dtype.itemsize}", [target, source])


@_rule(aten.clone.default, aten.copy_.default, aten.copy.default, aten._to_copy.default)
def _copy(call: Call, tape: Tape) -> list[Kernel] | None:
    source = call.named.get("src", call.named["self"])
    if not isinstance(source, View) or len(source.shape) > len(_target(call).shape):
        return None
    kernel = _copying(_target(call), source)
    return [kernel] if kernel else None


@_rule(aten.cat.default, aten.stack.default)
def _cat(call: Call, tape: Tape) -> list[Kernel] | None:
    whole = _target(call)
    dim, start, kernels = call.named["dim"] % len(whole.shape), 0, []
    for part in call.named["tensors"]:
        if call.op is aten.stack.default:
            shape, strides = ((*v[:dim], 1, *v[dim:]) for v in (part.shape, part.strides))
            part = replace(part, shape=shape, strides=strides)
        offset = whole.offset + start * whole.strides[dim] * whole.dtype.itemsize
        kernel = _copying(replace(whole, offset=offset, shape=part.shape), part)
        if kernel is None:
            return None
        kernels.append(kernel)
        start += part.shape[dim]
    return kernels


# For each operator, from its arguments: the kernel, its two operands and its scalar.
_Form = tuple[str, Any, Any, Any] | None
_POWERS = {2: "mul", 3: "cube"}


def _unary(name: str) -> Callable[..., _Form]:
    return lambda x: (name, x, x, 0)


def _binary(name: str) -> Callable[..., _Form]:
    return lambda a, b, scalar=0: (name, a, b, scalar)


_POINTWISE: dict[str, Callable[..., _Form]] = {
    **{name: _unary(name) for name in ("neg", "relu", "exp", "tanh", "sigmoid", "silu")},
    **{
        f"{name}.{form}": _binary(name)
        for name in ("add", "mul", "div")
        for form in ("Tensor", "Scalar")
    },
    **{name: _binary(name) for name in ("threshold_backward", "sigmoid_backward", "tanh_backward")},
    "sub.Tensor": lambda a, b, alpha: ("add", a, b, -alpha),
    "rsub.Scalar": lambda a, b, alpha: ("add", b, a, -alpha),
    "pow.Tensor_Scalar": lambda x, n: (_POWERS[n], x, x, 0) if n in _POWERS else None,
    "gelu": lambda x, form: ("gelu" if form == "none" else "gelu_tanh", x, x, 0),
    "gelu_backward": lambda dy, x, form: ("gelu_backward", dy, x, 0) if form == "none" else None,
}


def _pointwise(form: Callable[..., _Form]) -> Rule:
    def rule(call: Call, tape: Tape) -> list[Kernel] | None:
        chosen = form(*call.named.values())
        if chosen is None:
            return None
        name, *operands, scalar = chosen
        views = [
            x
            if isinstance(x, View)
            else tape.constant(torch.tensor(x, dtype=torch.float64, device="cpu").float())
            for x in operands
        ]
        return [_walk(name, [_target(call), *views], float(scalar))]

    return rule


for _name, _form in _POINTWISE.items():
    _base, _, _overload = _name.partition(".")
    for _packet in (getattr(aten, _base), getattr(aten, f"{_base}_", None)):
        if _op := getattr(_packet, _overload or "default", None):
            _rule(_op)(_pointwise(_form))


@_rule(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
def _matmul(call: Call, tape: Tape) -> list[Kernel] | None:
    if call.named.get("alpha", 1) != 1 or call.named.get("beta", 1) != 1:
        return None
    *bias, a, b = (value for value in call.named.values() if isinstance(value, View))
    result = _target(call)
    shape, depth = (1, *result.shape)[-3:], a.shape[-1]
    if result.numel * depth > _MOST_MULTIPLICATIONS:
        return None
    operands = [result, a, b, bias[0] if bias else None]
    strides = [view.strides_as(shape) if view else (0, 0, 0) for view in operands]
    return [Kernel("matmul", operands, [*shape, depth, *leaves(strides)])]


def _by_rows(
    name: str, operands: list[Any], x: View, dims: int, *floats: float
) -> list[Kernel] | None:
    """A kernel over contiguous operands, for which the last `dims` of `x` make a row."""
    if not x.shape or not all(view is None or view.is_contiguous for view in operands):
        return None
    columns = math.prod(x.shape[len(x.shape) - dims :])
    return [Kernel(name, operands, [x.numel // columns, columns], [*floats])]


@_rule(aten.sum.dim_IntList)
def _sum(call: Call, tape: Tape) -> list[Kernel] | None:
    x = call.named["self"]
    dims = sorted(dim % max(len(x.shape), 1) for dim in call.named["dim"] or ())
    if not dims or dims != [*range(len(dims))] or math.prod(x.shape[: len(dims)]) > _MOST_SUMMANDS:
        return None
    return _by_rows("sum_rows", [*call.results, x], x, len(x.shape) - len(dims))


@_rule(aten._softmax.default)
def _softmax(call: Call, tape: Tape) -> list[Kernel] | None:
    x = call.named["self"]
    if call.named["dim"] not in (-1, len(x.shape) - 1):
        return None
    return _by_rows("softmax", [*call.results, x], x, 1)


@_rule(aten.native_layer_norm.default)
def _layer_norm(call: Call, tape: Tape) -> list[Kernel] | None:
    x, shape, weight, bias, epsilon = call.named.values()
    return _by_rows("layer_norm", [*call.results, x, weight, bias], x, len(shape), epsilon)


@_rule(aten.native_layer_norm_backward.default)
def _layer_norm_backward(call: Call, tape: Tape) -> list[Kernel] | None:
    gradient, x, shape, mean, scale, weight, _, _ = call.named.values()
    operands = [*call.results, gradient, x, mean, scale, weight]
    return _by_rows("layer_norm_backward", operands, x, len(shape))


def _by_heads(name: str, first: list[Any], call: Call) -> list[Kernel] | None:
    named = call.named
    query, key, value = named["query"], named["key"], named["value"]
    batch, heads, queries, features = query.shape
    keys = key.shape[2]
    if (
        named["dropout_p"]
        or not key.shape == value.shape == (batch, heads, keys, features)
        or query.numel * keys > _MOST_MULTIPLICATIONS
    ):
        return None
    operands = [*first, query, key, value, named["attn_mask"]]
    strides = [view.strides_as(query.shape) if view else (0, 0, 0, 0) for view in operands]
    sizes = [batch, heads, queries, keys, features, int(named["is_causal"])]
    scale = features**-0.5 if named["scale"] is None else named["scale"]
    return [Kernel(name, operands, [*sizes, *leaves(strides)], [scale])]


@_rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(call: Call, tape: Tape) -> list[Kernel] | None:
    result, sums = call.results
    column = sums and replace(sums, shape=(*sums.shape, 1), strides=(*sums.strides, 1))
    return _by_heads("attention", [result, column], call)


@_rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _attention_backward(call: Call, tape: Tape) -> list[Kernel] | None:
    return _by_heads("attention_backward", [*call.results, call.named["grad_out"]], call)
