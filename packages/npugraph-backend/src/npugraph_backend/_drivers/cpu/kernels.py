"""Which calls the kernels of kernels.cpp can do, and with what sizes and strides.

They are for small tensors, where torch spends longer on preparing a kernel than in it. Each rule
returns None for what it does not cover, and then torch's operator is called.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch

from ..._analysis.layouts import span
from ..._analysis.operators import base_name
from ..._torch import training
from ..._torch.basics import Operator, leaves
from .tape import Call, Kernel, Tape, View

aten = torch.ops.aten

# Above these, torch's kernels and its threads do better.
_MOST_ELEMENTS = 1 << 16
_MOST_POINTWISE_ELEMENTS = 1 << 20
_MOST_MULTIPLICATIONS = 1 << 32
_MOST_ATTENTION_MULTIPLICATIONS = 1 << 26
_MOST_SUMMANDS = 512  # A longer plain sum would be less exact than torch's cascade.

Rule = Callable[[Call, Tape], list[Kernel] | None]
_RULES: dict[Operator, Rule] = {}
_SIZE_LIMITS: dict[Operator, float] = {}


def kernels_for(call: Call, tape: Tape) -> list[Kernel] | None:
    rule = _RULES.get(call.op)
    if rule is None:
        return None
    # In evaluation, a batch norm's other results are empty.
    results = call.results[:1] if rule is _batch_norm else call.results
    views = [leaf for leaf in leaves([call.named, results]) if isinstance(leaf, View)]
    most = _SIZE_LIMITS.get(call.op, _MOST_ELEMENTS)
    if not all(0 < view.numel <= most for view in views):
        return None
    if rule not in (_copy, _cat) and any(view.dtype != torch.float32 for view in views):
        return None
    return rule(call, tape)


def _rule(*ops: Operator, most_elements: float = _MOST_ELEMENTS) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        _SIZE_LIMITS.update(dict.fromkeys(ops, most_elements))
        return rule

    return register


def _target(call: Call) -> View:
    """The result, or the first argument if the operator works in place."""
    return call.results[0] or call.named["self"]  # type: ignore[no-any-return]


def _walk(name: str, views: list[View], s: float = 0.0, t: float = 0.0) -> Kernel:
    """Visit the first view in the order of its memory, in as few dimensions as strides allow."""
    shape = views[0].shape
    columns = zip(shape, *(view.strides_as(shape) for view in views), strict=True)
    merged: list[list[int]] = []
    for size, *strides in sorted((c for c in columns if c[0] > 1), key=lambda c: -c[1]):
        if merged and merged[-1][1:] == [size * stride for stride in strides]:
            size *= merged.pop()[0]
        merged.append([size, *strides])
    merged = merged or [[1] * (1 + len(views))]
    return Kernel(name, [*views], [len(merged), *leaves(merged)], [s, t])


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


# For each operator, from its arguments: the kernel, its two operands and up to two scalars.
_Form = tuple[Any, ...] | None
_POWERS = {2: "mul", 3: "cube"}


def _unary(name: str) -> Callable[..., _Form]:
    return lambda x: (name, x, x, 0)


def _binary(name: str) -> Callable[..., _Form]:
    return lambda a, b, scalar=0: (name, a, b, scalar)


def _clamp(x: View, low: float | None, high: float | None) -> _Form:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return ("clamp", x, x, low, high) if low <= high else None


_POINTWISE: dict[str, Callable[..., _Form]] = {
    **{name: _unary(name) for name in ("neg", "rsqrt", "exp", "tanh", "sigmoid", "silu")},
    **{
        f"{name}.{form}": _binary(name)
        for name in ("add", "mul", "div")
        for form in ("Tensor", "Scalar")
    },
    **{name: _binary(name) for name in ("threshold_backward", "sigmoid_backward", "tanh_backward")},
    "relu": lambda x: _clamp(x, 0, None),
    "hardtanh": _clamp,
    "clamp": _clamp,
    "elu": lambda x, alpha, *scales: ("elu", x, x, alpha) if scales == (1, 1) else None,
    "elu_backward": lambda dy, alpha, scale, input_scale, is_result, x: (
        ("elu_backward", dy, x, alpha) if scale == input_scale == 1 and not is_result else None
    ),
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
        name, a, b, *scalars = chosen
        views = [
            x
            if isinstance(x, View)
            else tape.constant(torch.tensor(x, dtype=torch.float64, device="cpu").float())
            for x in (a, b)
        ]
        return [_walk(name, [_target(call), *views], *map(float, scalars))]

    return rule


for _name, _form in _POINTWISE.items():
    _base, _, _overload = _name.partition(".")
    for _packet in (getattr(aten, _base), getattr(aten, f"{_base}_", None)):
        if _op := getattr(_packet, _overload or "default", None):
            _rule(_op, most_elements=_MOST_POINTWISE_ELEMENTS)(_pointwise(_form))


@_rule(
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default),
    most_elements=math.inf,
)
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


def _all_contiguous(operands: list[Any]) -> bool:
    return all(view is None or view.is_contiguous for view in operands)


@_rule(aten.convolution.default, most_elements=math.inf)
def _convolution(call: Call, tape: Tape) -> list[Kernel] | None:
    x, weight, bias, stride, padding, dilation, transposed, _, groups = call.named.values()
    result, rank = _target(call), len(weight.shape) - 2
    if (
        transposed
        or rank > 2
        or len(x.shape) != rank + 2
        or stride[-1] > 2
        or min(padding) < 0
        or result.numel * math.prod(weight.shape[1:]) > _MOST_MULTIPLICATIONS
        or not _all_contiguous([result, x, weight, bias])
    ):
        return None
    # One number may stand for both axes, and a sequence is an image of height 1.
    settings = ((given * rank)[:rank] for given in (stride, padding, dilation))
    axes = [*zip(x.shape[2:], result.shape[2:], weight.shape[2:], *settings, strict=True)]
    axes = [(1, 1, 1, 1, 0, 1), *axes][-2:]
    sizes = [x.shape[0], groups, weight.shape[1], weight.shape[0] // groups, *axes[0], *axes[1]]
    operands = [result, x, weight, bias, None, None, None, None]
    return [Kernel("convolution", operands, sizes, [0.0, -math.inf, math.inf])]


@_rule(
    *(aten.native_batch_norm.default, aten._native_batch_norm_legit_no_training.default),
    most_elements=math.inf,
)
def _batch_norm(call: Call, tape: Tape) -> list[Kernel] | None:
    x, weight, bias, mean, variance, *_, epsilon = call.named.values()
    result, *empty = call.results
    operands = [result, x, weight, bias, mean, variance, *empty]
    if (
        call.named.get("training")
        or not (mean and variance and _all_contiguous(operands))
        or any(view and view.numel for view in empty)
    ):
        return None
    sizes = [*x.shape[:2], math.prod(x.shape[2:])]
    return [Kernel("batch_norm", operands, sizes, [epsilon, -math.inf, math.inf])]


def _by_rows(
    name: str, operands: list[Any], x: View, dims: int, *floats: float
) -> list[Kernel] | None:
    """A kernel over contiguous operands, for which the last `dims` of `x` make a row."""
    if not x.shape or not _all_contiguous(operands):
        return None
    columns = math.prod(x.shape[len(x.shape) - dims :])
    return [Kernel(name, operands, [x.numel // columns, columns], [*floats])]


def _reduced(call: Call) -> tuple[list[int], bool]:
    """The dimensions that a reduction takes away, and whether they are the last ones."""
    rank = len(call.named["self"].shape)
    dims = sorted(dim % max(rank, 1) for dim in call.named.get("dim") or range(rank))
    return dims, dims == [*range(rank - len(dims), rank)]


@_rule(aten.sum.dim_IntList, aten.sum.default, aten.mean.dim, aten.mean.default)
def _sum(call: Call, tape: Tape) -> list[Kernel] | None:
    x, (dims, are_last) = call.named["self"], _reduced(call)
    is_mean, count = call.op.overloadpacket is aten.mean, x.numel // _target(call).numel
    if are_last:
        return _by_rows("sum_columns", [*call.results, x], x, len(dims), count if is_mean else 1)
    if is_mean or dims != [*range(len(dims))] or count > _MOST_SUMMANDS:
        return None
    return _by_rows("sum_rows", [*call.results, x], x, len(x.shape) - len(dims))


@_rule(aten.linalg_vector_norm.default, most_elements=_MOST_POINTWISE_ELEMENTS)
def _norm(call: Call, tape: Tape) -> list[Kernel] | None:
    x, (dims, are_last) = call.named["self"], _reduced(call)
    # Of one element torch takes the magnitude, which cannot overflow.
    if call.named["ord"] != 2 or not are_last or x.numel == _target(call).numel:
        return None
    return _by_rows("norm", [*call.results, x], x, len(dims))


@_rule(aten.mse_loss.default, aten.mse_loss_backward.default)
def _mse_loss(call: Call, tape: Tape) -> list[Kernel] | None:
    *gradient, x, target, reduction = call.named.values()
    if not reduction or x.shape != target.shape or any(view.numel > 1 for view in gradient):
        return None
    count, operands = x.numel if reduction == 1 else 1, [*call.results, x, target, *gradient]
    if gradient:
        return _by_rows("mse_loss_backward", operands, x, len(x.shape), 2 / count)
    return _by_rows("mse_loss", operands, x, len(x.shape), count)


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


def _column(view: View) -> View:
    return replace(view, shape=(*view.shape, 1), strides=(*view.strides, 1))


def _by_heads(name: str, first: list[Any], call: Call) -> list[Kernel] | None:
    named = call.named
    query, key, value = named["query"], named["key"], named["value"]
    batch, heads, queries, features = query.shape
    _, shared, keys, _ = key.shape
    if (
        named["dropout_p"]
        or not key.shape == value.shape == (batch, shared, keys, features)
        or heads % shared
        or (shared != heads and name == "attention_backward")
        or query.numel * keys > _MOST_ATTENTION_MULTIPLICATIONS
    ):
        return None
    operands = [*first, query, key, value, named["attn_mask"]]
    strides = [view.strides_as(query.shape) if view else (0, 0, 0, 0) for view in operands]
    sharing = [1] * len(first) + [1, heads // shared, heads // shared, 1]
    layouts = leaves([*zip(strides, sharing, strict=True)])
    sizes = [batch, heads, queries, keys, features, int(named["is_causal"])]
    scale = features**-0.5 if named["scale"] is None else named["scale"]
    return [Kernel(name, operands, [*sizes, *layouts], [scale])]


@_rule(aten._scaled_dot_product_flash_attention_for_cpu.default, most_elements=math.inf)
def _attention(call: Call, tape: Tape) -> list[Kernel] | None:
    result, sums = call.results
    return _by_heads("attention", [result, sums and _column(sums)], call)


@_rule(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _attention_backward(call: Call, tape: Tape) -> list[Kernel] | None:
    given = call.named["grad_out"], call.named["out"], _column(call.named["logsumexp"])
    return _by_heads("attention_backward", [*call.results, *given], call)


@_rule(training.sgd, training.adam, most_elements=math.inf)
def _update(call: Call, tape: Tape) -> list[Kernel] | None:
    *lists, settings, first, second, maximize = call.named.values()
    kernels = []
    for operands in zip_longest(*lists):
        param, *others = filter(None, operands)
        is_dense = span(param.shape, param.strides) == param.numel
        steps = param.strides_as(param.shape)
        if not is_dense or any(v.numel > 1 and v.strides_as(v.shape) != steps for v in others):
            return None
        flags = [param.numel, *map(int, (first, second, maximize))]
        kernels.append(Kernel(base_name(call.op), [*operands, settings], flags))
    return kernels
