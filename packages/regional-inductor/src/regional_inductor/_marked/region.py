"""A piece of graph that compiles itself when it is first called with inputs of a new kind.

Compiling at the call, not in the backend, means that the real strides, aliasing, grad mode and
autocast state are known, and that graphs which Dynamo compiled apart can share the code.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from .._torch import compilers, context, graphs
from .._warning import warn
from .settings import Compiler, Settings

log = logging.getLogger("regional_inductor")


class Region(nn.Module):
    """`shapes` has, for each input, what `graphs.static_shape` says of it: None where it varies."""

    def __init__(
        self, name: str, graph: fx.GraphModule, settings: Settings, shapes: Sequence[Any]
    ) -> None:
        super().__init__()
        self.name = name
        self.graph = graph
        self.settings = settings
        self.shapes = tuple(shapes)
        self._by_inputs: dict[Hashable, Callable[..., Any]] = {}
        self._variants: list[tuple[Hashable, compilers.Compiled]] = []
        self._warned: set[str] = set()

    def forward(self, *inputs: Any) -> Any:
        if reason := context.why_cannot_compile():
            return self._as_traced(reason)(*inputs)
        try:
            kind, sizes = _describe(inputs)
        except _Unsupported as error:
            return self._as_traced(str(error))(*inputs)
        run = self._by_inputs.get((kind, sizes))
        if run is None:
            if len(self._by_inputs) > 1024:
                self._by_inputs.clear()
            run = self._by_inputs[kind, sizes] = self._find_or_compile(kind, inputs)
        return run(*inputs)

    def _find_or_compile(self, kind: Hashable, inputs: Sequence[Any]) -> Callable[..., Any]:
        for known, variant in self._variants:
            if known == kind and variant.accepts(inputs):
                return variant.run
        if len(self._variants) >= context.recompile_limit() * 2:
            return self._as_traced(f"it has been compiled {len(self._variants)} times")
        start = time.perf_counter()
        try:
            variant = compilers.compile_for(self._compiler(), self.graph, inputs, self.shapes)
        except Exception as error:
            error.add_note(f"while compiling the region {self.name}")
            raise
        log.info("compiled the region %s in %.1f s", self.name, time.perf_counter() - start)
        self._variants.append((kind, variant))
        return variant.run

    def _compiler(self) -> compilers.GraphCompiler:
        forward, backward = self.settings.forward, self.settings.backward
        if isinstance(forward, Mapping) and (forward == backward or not torch.is_grad_enabled()):
            return compilers.inductor(forward)
        return compilers.by_direction(self._direction(forward), self._direction(backward))

    def _direction(self, compiler: Compiler) -> compilers.GraphCompiler:
        if compiler is None:
            return lambda graph, _: compilers.boxed(graph)
        if not isinstance(compiler, Mapping):
            return compiler

        # The other direction decides the strides of saved tensors, so this waits to see them.
        def at_first_call(graph: fx.GraphModule, _: Sequence[Any]) -> Region:
            shapes = map(graphs.static_shape, graph.graph.find_nodes(op="placeholder"))
            settings = Settings(compiler, compiler)
            return Region(self.name, graphs.detached_copy(graph), settings, list(shapes))

        return at_first_call

    def _as_traced(self, reason: str) -> Callable[..., Any]:
        if reason not in self._warned:
            self._warned.add(reason)
            warn(f"the region {self.name} runs as traced: {reason}")
        return self.graph

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code is not pickled: the copy finds it in Inductor's cache."""
        return Region, (self.name, self.graph, self.settings, self.shapes)


class _Unsupported(Exception):
    pass


def _describe(inputs: Sequence[Any]) -> tuple[Hashable, Hashable]:
    """All that compiled code depends on: what must match exactly, and what guards may let vary."""
    kind: list[Any] = [graphs.ambient_state()]
    sizes: list[Any] = []
    storages: dict[int, int] = {}
    for position, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise _Unsupported("an input is a sparse or nested tensor")
            first = storages.setdefault(graphs.storage_id(value), position)
            # Code for inputs that share memory depends on just how they overlap.
            overlap = first != position and (first, *map(_extent, (inputs[first], value)))
            same = first != position and next(i for i, v in enumerate(inputs) if v is value)
            kind.append((graphs.tensor_traits(value), overlap, same))
            sizes.append((value.shape, value.stride()))
        elif type(value) is int:
            sizes.append(value)
        elif value is None or type(value) in (float, bool):
            kind.append(repr(value))
        else:
            raise _Unsupported(f"an input is a {type(value).__name__}")
    return tuple(kind), tuple(sizes)


def _extent(tensor: torch.Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride()
