"""Keeps composite operators, such as `linear`, whole while AOTAutograd traces.

Such an operator has no kernel and no derivative: the dispatcher runs it as other operators. During
a trace it gets a kernel that calls a custom operator with its schema, which nothing decomposes.
`restore` puts the real one in that node's place. Its backward is that of its parts, computed anew.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode

from .basics import Operator, is_dispatched, pytree

_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_CAST = torch.ops.aten._to_copy.default
_NAMESPACE = "aot_utils_whole"
_real: dict[Any, Operator] = {}
# False inside the operator's own fake kernel and backward, which need its parts.
_keeping: ContextVar[bool] = ContextVar("keeping", default=True)


def is_composite(op: object) -> bool:
    """To the tracer, that is: torch also gives some operators such a kernel in Python."""
    return isinstance(op, Operator) and is_dispatched(op) and op._can_decompose()


@contextmanager
def kept_whole(
    operators: Collection[Operator], named: Collection[Any], parts: dict[Any, Operator]
) -> Iterator[None]:
    """`named` are those that were listed as overloads. `parts` gets what was decomposed anyway."""
    with ExitStack() as stack:
        for op in operators:
            stack.enter_context(_with_kernel(op, _kernel(op, op in named, parts)))
            # In C++ this one calls the default overload, and in Python it skips that.
            vec: Any = getattr(op.overloadpacket, "vec", None)
            if op._overloadname == "default" and is_composite(vec) and vec not in operators:
                stack.enter_context(_with_kernel(vec, functools.partial(vec._op_dk, _COMPOSITE)))
        yield


def restore(gm: fx.GraphModule) -> None:
    for module in gm.modules():
        if isinstance(module, fx.GraphModule):
            nodes = [node for node in module.graph.nodes if node.target in _real]
            for node in nodes:
                node.target = _real[node.target]
            if nodes:
                module.recompile()


@contextmanager
def _with_kernel(op: Any, kernel: Callable[..., Any]) -> Iterator[None]:
    before = dict(op.py_kernels)
    op.py_kernels.update({_COMPOSITE: kernel, DispatchKey.Autograd: kernel})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(before)
        op._dispatch_cache.clear()


def _kernel(op: Operator, is_named: bool, parts: dict[Any, Operator]) -> Callable[..., Any]:
    decompose = op.py_kernels.get(_COMPOSITE) or functools.partial(op._op_dk, _COMPOSITE)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if _keeping.get() and tensors and all(type(x) is FunctionalTensor for x in tensors):
            found, is_pure = _probe(decompose, args, kwargs)
            # Of a packet such as `aten.where`, the overloads that only lead to another still do.
            is_alias = not is_named and any(p.overloadpacket is op.overloadpacket for p in found)
            # Autocast is still on only if the operator leaves its casts to its parts.
            casts = torch.is_autocast_enabled(tensors[0].device.type) and _CAST in found
            if is_pure and not (is_alias or casts) and _has_plain_schema(op):
                return _with_gradient(_stand_in(op), op, args, kwargs)
            parts.update(dict.fromkeys(found, op))
        return decompose(*args, **kwargs)

    return kernel


def _has_plain_schema(op: Operator) -> bool:
    values = *op._schema.arguments, *op._schema.returns
    gives_tensors = {str(value.type) for value in op._schema.returns} <= {"Tensor", "List[Tensor]"}
    return gives_tensors and not any(value.alias_info for value in values)


@contextmanager
def decomposing() -> Iterator[None]:
    token = _keeping.set(False)
    try:
        yield
    finally:
        _keeping.reset(token)


class _Parts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Operator] = []
        self.is_pure = True

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_composite(op):
            with self:
                return op.decompose(*args, **(kwargs or {}))
        self.found.append(op)
        # Such a size would become a symbol that no node of the graph gives.
        is_masked = any(getattr(x, "dtype", None) == torch.bool for x in pytree.tree_leaves(args))
        if _DATA_DEPENDENT & set(op.tags) and (op is not torch.ops.aten.index.Tensor or is_masked):
            raise NotImplementedError
        if torch.Tag.nondeterministic_seeded in op.tags:
            given = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
            self.is_pure &= "attention" in str(op) and not (given | (kwargs or {})).get("dropout_p")
        return op(*args, **(kwargs or {}))


def _probe(decompose: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[Operator], bool]:
    """Its parts, and whether it draws no numbers, writes to no input, and returns new tensors."""
    blanks = []

    def blank(x: torch.Tensor) -> torch.Tensor:
        blanks.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device))
        return blanks[-1]

    with decomposing(), disable_proxy_modes_tracing(), torch.no_grad():
        args, kwargs = pytree.tree_map_only(torch.Tensor, blank, (args, kwargs))
        try:
            with _Parts() as parts:
                results = pytree.tree_leaves(decompose(*args, **kwargs))
        except Exception:  # The real call will raise it again, if it is the user's mistake.
            return parts.found, False
        tensors = [x for x in results if isinstance(x, torch.Tensor)]
        is_written = any(torch._functionalize_has_data_mutation(x.elem) for x in blanks)  # type: ignore[attr-defined]
        storages = [x.untyped_storage()._cdata for x in (*blanks, *tensors)]
    is_new = len(tensors) == len(results) and len(set(storages)) == len(storages)
    return parts.found, parts.is_pure and is_new and not is_written


@functools.cache
def _stand_in(op: Operator) -> Operator:
    name = str(op).replace(".", "_")
    schema = str(op._schema)
    torch.library.define(f"{_NAMESPACE}::{name}", schema[schema.index("(") :])

    def run(*args: Any, **kwargs: Any) -> Any:
        with decomposing():
            return op(*args, **kwargs)

    torch.library.impl(f"{_NAMESPACE}::{name}", "default", run)
    torch.library.register_fake(f"{_NAMESPACE}::{name}", run)
    stand_in: Operator = getattr(getattr(torch.ops, _NAMESPACE), name).default
    _real[stand_in] = op
    return stand_in


def _with_gradient(stand_in: Operator, op: Operator, args: Any, kwargs: Any) -> Any:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(function: Operator, tensors: Any) -> Any:
        given = dict(zip(places, tensors, strict=True))
        own = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
        own_args, own_kwargs = pytree.tree_unflatten(own, structure)
        return function(*own_args, **own_kwargs)

    shape: list[Any] = []

    class Whole(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *tensors: FunctionalTensor) -> Any:
            # As they are now. Eager's parts may not save an input that is then written to.
            context.save_for_backward(
                *(FunctionalTensor.to_functional(x.from_functional()) for x in tensors)
            )
            context.set_materialize_grads(False)
            results, result_structure = pytree.tree_flatten(call(stand_in, tensors))
            shape.append(result_structure)
            return tuple(results)

        @staticmethod
        def backward(context: Any, *incoming: torch.Tensor | None) -> Any:
            pairs = zip(context.saved_tensors, context.needs_input_grad, strict=True)
            inputs = [x.detach().requires_grad_(is_needed) for x, is_needed in pairs]
            with decomposing(), torch.enable_grad(), torch._C._DisableAutocast():
                results = zip(pytree.tree_leaves(call(op, inputs)), incoming, strict=True)
                ends = {y: g for y, g in results if g is not None and y.requires_grad}
                needed = [x for x in inputs if x.requires_grad]
                found = iter(
                    torch.autograd.grad([*ends], needed, [*ends.values()], allow_unused=True)
                    if ends
                    else ()
                )
            return tuple(next(found, None) if x.requires_grad else None for x in inputs)

    results = Whole.apply(*(leaves[place] for place in places))
    return pytree.tree_unflatten(results, shape[0])
