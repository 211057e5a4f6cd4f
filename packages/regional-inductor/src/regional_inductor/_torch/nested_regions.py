"""Regions marked by `torch.compiler.nested_compile_region`, which are `invoke_subgraph` nodes."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import _get_closure_vars
from torch._guards import TracingContext
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph_inductor_compile

from . import graphs


def compilers_of(node: fx.Node, body: fx.GraphModule) -> tuple[Any, Any] | None:
    """The forward and backward compilers in the region's `nested_region_config`, if it has one."""
    key = "nested_region_config"
    # Regions that trace alike share a body, so the node's own setting comes first.
    return _compilers((node.meta.get("custom") or {}).get(key) or body.meta.get(key))


def _compilers(config: Any) -> tuple[Any, Any] | None:
    return (_as_options(config.fw_compiler), _as_options(config.bw_compiler)) if config else None


def _as_options(compiler: Any) -> Any:
    """torch's own compiler leaves out Inductor's decompositions, so only its options are kept."""
    if compiler is invoke_subgraph_inductor_compile:
        return {}
    if (
        isinstance(compiler, functools.partial)
        and compiler.func is invoke_subgraph_inductor_compile
    ):
        return dict(compiler.keywords.get("inductor_config_patches") or {})
    return compiler


def refuse_unsafe_uses() -> None:
    """Raise for what went wrong while Dynamo traced the present frame, and cannot be undone."""
    output = _dynamo_output()
    if output is not None and any(map(_region_calls, _traced_graphs(output))):
        _refuse_shifted_arguments(output)
        _refuse_lost_settings(output)


def _refuse_lost_settings(output: Any) -> None:
    """torch keeps a mark's settings on the function, and a repeated trace's on the code."""
    repeated = {code for code, _, _ in _reuse_entries()}
    functions = [mark.__marked_compile_region_fn__ for mark in _marks_used(output)]
    for one, other in itertools.combinations(functions, 2):
        settings = [_compilers(f.__marked_compile_region_config__) for f in (one, other)]
        code = getattr(one, "__code__", None)
        same_trace = code in repeated and code is getattr(other, "__code__", None)
        if (one is other and settings[0]) or (same_trace and settings[0] != settings[1]):
            raise RuntimeError(
                f"torch.compiler.nested_compile_region on {getattr(code, 'co_name', one)} is "
                "refused: it is marked twice with settings, and torch uses one mark's for both. "
                "Mark it once, or with regional_inductor.region."
            )


def _marks_used(output: Any) -> list[Any]:
    """torch's wrappers that the frame called. Each leaves a guard on the function that it holds."""
    holders = {}
    for guard in output.guards:
        source = guard.originating_source
        while (base := getattr(source, "base", None)) is not None:
            if source.name == f"{base.name}.__closure__":
                holders[base.name] = base
            source = base
    scope = {"L": output.local_scope, "G": output.global_scope}
    marks = [
        holders[name].get_value(scope, dict(_get_closure_vars()), {}) for name in sorted(holders)
    ]
    return list(dict.fromkeys(m for m in marks if hasattr(m, "__marked_compile_region_fn__")))


def _refuse_shifted_arguments(output: Any) -> None:
    """Raise if Dynamo may have given one call of a region the arguments of another.

    Newer torch traces a region once and repeats the trace for later calls. Dynamo matches
    their tensors by position after dropping duplicates, so the positions shift when one call
    repeats a tensor and another does not. The graph no longer shows this. It can only happen
    unnoticed when the traced body takes fewer tensors of some shape than the call passed, or when
    a later call's tensors do not fit the body, and those are the cases refused here.
    """
    calls: dict[str, list[fx.Node]] = {}
    for graph in _traced_graphs(output):
        for node in _region_calls(graph):
            calls.setdefault(str(node.args[1]), []).append(node)
    for code, passed, entry in _reuse_entries():
        name = getattr(code, "co_name", "a function")
        nodes = calls.get(entry.body_name, [])
        inputs = entry.body_gmod.graph.find_nodes(op="placeholder")
        origins = (type(origin).__name__ for origin in entry.subgraph_input_mapping)
        taken = Counter(
            _kind(node) for node, o in zip(inputs, origins, strict=False) if o == "LiftedUserArg"
        )
        ambiguous = any(0 < taken[kind] < count for kind, count in passed.items())
        misfit = any(
            _kind(operand) != _kind(expected)
            for node in nodes
            for operand, expected in zip(node.args[2:], inputs, strict=False)
        )
        if len(nodes) > 1 and (ambiguous or misfit):
            raise RuntimeError(
                f"torch.compiler.nested_compile_region on {name} is refused: a call passes one "
                "tensor twice, or leaves one of several tensors of the same shape and dtype "
                "unused, and torch may then give another call the wrong arguments. Mark it with "
                "regional_inductor.region."
            )


def _kind(node: Any) -> str | None:
    value = graphs.example_value(node) if isinstance(node, fx.Node) else None
    return str((tuple(value.shape), value.dtype)) if isinstance(value, torch.Tensor) else None


def _reuse_entries() -> Iterator[tuple[Any, Counter[str], Any]]:
    """Each reusable trace, with its function's code and the kinds of tensor that it was passed."""
    context = TracingContext.try_get()
    if context is None:
        return
    cache = context.hop_dispatch_set_cache.get_cache(torch.ops.higher_order.invoke_subgraph)
    for key, entries in getattr(cache, "subgraph_reuse_cache", {}).items():
        # In torch 2.16 the key also holds the autocast state.
        code = key[0] if isinstance(key, tuple) else key
        for condition, entry in entries:
            passed = Counter(
                str((tuple(metadata[0]), metadata[2]))
                for tag, metadata in condition.input_checks
                if tag.name == "TENSOR"
            )
            yield code, passed, entry


def _region_calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if graphs.operator_name(node) == "invoke_subgraph"]


def _dynamo_output() -> Any:
    """What Dynamo has built for the frame that it is compiling, if it is compiling one."""
    from torch._dynamo.symbolic_convert import tls

    return getattr(getattr(tls, "current_tx", None), "output", None)


def _traced_graphs(output: Any) -> list[fx.Graph]:
    """The frame's graphs, as they were before AOTAutograd."""
    bodies = [m for m in output.nn_modules.values() if isinstance(m, fx.GraphModule)]
    return [output.graph, *(body.graph for body in bodies)]
