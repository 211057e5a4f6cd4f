"""Compiles a graph for real inputs with Inductor or AOTAutograd, without Dynamo."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._python_dispatch import _disable_current_modes

GraphCompiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

without_modes: Callable[[], Any] = _disable_current_modes


@dataclass(frozen=True)
class Compiled:
    """`accepts` checks the sizes and strides of inputs; all else about them must be the same."""

    run: Callable[..., Any]
    accepts: Callable[[Sequence[Any]], bool]


def checked_options(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The Inductor options that these arguments of `torch.compile` stand for."""
    try:
        return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)
    except RuntimeError as error:
        raise ValueError(str(error).partition(", known options")[0]) from None


def inductor(options: Mapping[str, Any]) -> GraphCompiler:
    from torch._inductor.compile_fx import compile_fx

    # A region is one call among others in a step, so it must not take any input for a constant.
    # Folding can return the input itself for `x * 1`, and later code may write to it.
    patches = {"joint_graph_constant_folding": False, **options, "freezing": False}
    return lambda graph, inputs: compile_fx(graph, list(inputs), config_patches=patches)  # type: ignore[return-value]


def by_direction(forward: GraphCompiler, backward: GraphCompiler) -> GraphCompiler:
    """Split a graph into forward and backward ATen graphs, and compile each its own way."""
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._functorch.aot_autograd import aot_module_simplified

    from . import gradients

    def boxing(compiler: GraphCompiler) -> Any:
        def compile_boxed(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
            result = compiler(graph, inputs)
            if not callable(result):
                raise TypeError(f"the compiler {compiler!r} returned {result!r}, not a callable")
            return result if getattr(result, "_boxed_call", False) else make_boxed_func(result)

        return compile_boxed

    return lambda graph, inputs: aot_module_simplified(
        graph,
        list(inputs),
        fw_compiler=boxing(forward),
        bw_compiler=boxing(backward),
        partition_fn=gradients.Partitioner(),
    )


def boxed(graph: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """The graph in AOTAutograd's calling convention: one list, which the call empties."""
    from torch._dynamo.backends.debugging import boxed_nop

    return boxed_nop(graph, [])  # type: ignore[no-any-return]


def compile_for(
    compiler: GraphCompiler, graph: fx.GraphModule, inputs: Sequence[Any], shapes: Sequence[Any]
) -> Compiled:
    """Compile for inputs like these. A size or integer is symbolic where `shapes` has None."""
    from . import gradients

    shape_env = ShapeEnv()
    mode = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    fakes = [
        _fake(mode, value, shape, LocalSource(f"t{position}"))
        for position, (value, shape) in enumerate(zip(inputs, shapes, strict=True))
    ]
    # AOTAutograd watches a graph's first call through a dispatch mode, and this may be that call.
    with compile_lock, without_modes(), tracing(TracingContext(mode)), gradients.corrected():
        run = compiler(copy.deepcopy(graph), fakes)

    sized = [i for i, value in enumerate(inputs) if torch.is_tensor(value) or type(value) is int]
    guards = shape_env.produce_guards_expression([fakes[i] for i in sized])
    fixed = [[_fixed(number) for number in _numbers(fakes[i])] for i in sized]

    def accepts(others: Sequence[Any]) -> bool:
        values = [others[i] for i in sized]
        for value, wanted in zip(values, fixed, strict=True):
            if any(w not in (None, n) for n, w in zip(_numbers(value), wanted, strict=True)):
                return False
        return not guards or bool(shape_env.evaluate_guards_expression(guards, values))

    return Compiled(run, accepts)


def _fake(mode: FakeTensorMode, value: Any, shape: Any, source: LocalSource) -> Any:
    assert mode.shape_env is not None
    if type(value) is int and shape is None:
        return mode.shape_env.create_unspecified_symint_and_symbol(
            value, source, DimDynamic.DYNAMIC
        )
    if not isinstance(value, torch.Tensor):
        return value
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain or not isinstance(shape, tuple) or None not in shape:
        return mode.from_tensor(value, static_shapes=True, source=source)
    base = value._base
    context: Any = StatelessSymbolicContext(
        dynamic_sizes=[DimDynamic.DYNAMIC if size is None else DimDynamic.STATIC for size in shape],
        view_base_context=None
        if base is None
        else StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC] * base.dim()),
    )
    return mode.from_tensor(value, source=source, symbolic_context=context)


def _numbers(value: Any) -> tuple[Any, ...]:
    return (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)


def _fixed(number: int | torch.SymInt) -> int | None:
    if isinstance(number, int):
        return number
    return int(number.node.expr) if number.node.expr.is_number else None
