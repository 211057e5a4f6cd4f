"""Regions marked by `torch.compiler.nested_compile_region`, which are `invoke_subgraph` nodes."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph_inductor_compile

from . import graphs


def compilers_of(node: fx.Node, body: fx.GraphModule) -> tuple[Any, Any] | None:
    """The forward and backward compilers in the region's `nested_region_config`, if it has one."""
    key = "nested_region_config"
    # Regions that trace alike share a body, so the node's own setting comes first.
    config = (node.meta.get("custom") or {}).get(key) or body.meta.get(key)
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


def refuse_unsafe_reuse() -> None:
    """Raise if Dynamo may have given one call of a region the arguments of another.

    Newer torch traces a region once and repeats the trace for later calls. Dynamo matches
    their tensors by position after dropping duplicates, so the positions shift when one call
    repeats a tensor and another does not. The graph no longer shows this. It can only happen
    unnoticed when the traced body takes fewer tensors of some shape than the call passed, or when
    a later call's tensors do not fit the body, and those are the cases refused here.
    """
    calls: dict[str, list[fx.Node]] = {}
    entries = list(_reuse_entries())
    for graph in _traced_graphs() if entries else ():
        for node in graph.nodes:
            if graphs.operator_name(node) == "invoke_subgraph":
                calls.setdefault(node.args[1], []).append(node)  # type: ignore[arg-type]
    for name, passed, entry in entries:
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
                "tensor twice, or leaves one of several like tensors unused, and torch may then "
                "give another call the wrong arguments. Mark it with regional_inductor.region."
            )


def _kind(node: Any) -> str | None:
    value = graphs.example_value(node) if isinstance(node, fx.Node) else None
    return str((tuple(value.shape), value.dtype)) if isinstance(value, torch.Tensor) else None


def _reuse_entries() -> Iterator[tuple[str, Counter[str], Any]]:
    """Each reusable trace, with its function's name and the kinds of tensor that it was passed."""
    context = TracingContext.try_get()
    if context is None:
        return
    cache = context.hop_dispatch_set_cache.get_cache(torch.ops.higher_order.invoke_subgraph)
    for code, entries in getattr(cache, "subgraph_reuse_cache", {}).items():
        for condition, entry in entries:
            passed = Counter(
                str((tuple(metadata[0]), metadata[2]))
                for tag, metadata in condition.input_checks
                if tag.name == "TENSOR"
            )
            yield getattr(code, "co_name", "a function"), passed, entry


def _traced_graphs() -> list[fx.Graph]:
    """The graphs of the frame that Dynamo is compiling, as they were before AOTAutograd."""
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    if translator is None:
        return []
    bodies = [m for m in translator.output.nn_modules.values() if isinstance(m, fx.GraphModule)]
    return [translator.output.graph, *(body.graph for body in bodies)]
