"""Calls Inductor's C++ wrapper past the Python layers around it, where those have nothing to do.

AOTAutograd's layers exist for mutated inputs, aliased outputs, tensor subclasses, effects, autocast
and grad mode. Its record of the graph says which apply. Any layer not known here keeps them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import profiler
from torch.autograd.graph import increment_version

from .frames import without_disable

_KNOWN_LAYERS = {
    "aot_module_simplified.<locals>.forward",
    "SerializableCompiledFunction",
    "_create_runtime_wrapper.<locals>.runtime_wrapper",
}


def without_wrappers(compiled: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What Inductor made of a graph, or a function that does the same in fewer steps."""
    graph = _innermost(without_disable(compiled))
    if graph is None or not getattr(compiled, "serialize", None):
        return compiled  # type: ignore[no-any-return]
    record = compiled.serialize().runtime_metadata
    if (
        len(record.input_info) != len(inputs)
        or record.num_mutated_inp_runtime_indices
        or record.num_outputs_aliased
        or record.num_intermediate_bases
        or record.grad_enabled_mutation is not None
        # Guards hold these two to what they are now.
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
    ):
        return compiled  # type: ignore[no-any-return]
    mutated = record.mutated_graph_handled_indices_seen_by_autograd
    sizes = [position for position, value in enumerate(inputs) if isinstance(value, torch.SymInt)]
    call = calling(graph.current_callable, sizes, mutated)
    started = False

    def direct(*args: Any) -> Any:
        nonlocal started
        # The layers finish their records in the first call, and name the graph to a profiler.
        # A tool that wraps Inductor's call, as a tracer does to time it, must see each one too.
        if not started or profiler._is_profiler_enabled or hasattr(kind.__call__, "__wrapped__"):
            started = True
            return compiled(*args)
        return call(*args)

    kind = type(graph)
    vars(direct).update(serialize=compiled.serialize, direct=(sizes, list(mutated)))
    return direct


def calling(
    wrapper: Callable[[list[Any]], Any], sizes: Sequence[int], mutated: Sequence[int]
) -> Callable[..., Any]:
    """A function of a graph's inputs, given which of them are sizes, and which it writes to."""

    def call(*args: Any) -> Any:
        boxed = list(args)
        for position in sizes:
            boxed[position] = _as_tensor(args[position])
        if mutated:
            increment_version([args[position] for position in mutated])
        return wrapper(boxed)

    return call


def _innermost(layer: Any) -> Any:
    """Inductor's graph, if only known layers lie around it."""
    from torch._inductor.output_code import CompiledFxGraph

    while type(layer) is not CompiledFxGraph:
        code = getattr(layer, "__code__", None)
        if (code.co_qualname if code else type(layer).__name__) not in _KNOWN_LAYERS:
            return None
        layer = getattr(layer, "__wrapped__", None)
    return layer


@functools.lru_cache(maxsize=256)
def _as_tensor(size: int) -> torch.Tensor:
    """The wrapper reads a size from a tensor, and would make a new one for every block."""
    return torch.tensor(size, device="cpu")
