"""AOTAutograd, and what it knows of the graph being compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import CompileContext, TracingContext

from .._report import Kind


def compile_with_autograd(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule, Kind], Any],
) -> Callable[..., Any]:
    return aot_autograd(  # type: ignore[no-any-return]
        fw_compiler=lambda graph, _: compiler(graph, "forward"),
        bw_compiler=lambda graph, _: compiler(graph, "backward"),
        inference_compiler=lambda graph, _: compiler(graph, "inference"),
        # Writes to inputs stay in the graph, and so are recorded too.
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def frame_name() -> str:
    """The function that Dynamo is compiling, with the id that its logs use."""
    context = TracingContext.try_get()
    codes = context.traced_code if context else []
    name = next((code.co_name for code in codes if code.co_name != "inner"), "graph")
    compile_id = CompileContext.current_compile_id()
    return name if compile_id is None else f"{name} [{compile_id}]"


def _metadata() -> Any:
    context = TracingContext.try_get()
    return context.fw_metadata if context else None


def static_inputs() -> list[int]:
    """Parameters, buffers, and what the user has marked with `mark_static_address`."""
    metadata = _metadata()
    return list(metadata.static_input_indices) if metadata else []


def needs_no_wrapper(
    dynamo: fx.GraphModule, aten: fx.GraphModule, example_inputs: Sequence[Any]
) -> bool:
    """Whether AOTAutograd's wrappers around this inference graph would only pass values on."""
    metadata = _metadata()
    if metadata is None or metadata.tokens or metadata.grad_enabled_mutation is not None:
        return False
    inputs = list(aten.graph.find_nodes(op="placeholder"))
    sources = [node.meta.get("desc") for node in inputs]
    outputs, wanted = (m.graph.find_nodes(op="output")[0].args[0] for m in (aten, dynamo))
    subclass_free = all(
        type(meta).__name__ == "PlainTensorMeta"
        for meta in (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta)
    )
    return (
        subclass_free
        and not torch._functorch.config.functionalize_rng_ops
        and not any(isinstance(value, list | tuple | dict) for value in example_inputs)
        and [type(source).__name__ for source in sources] == ["PlainAOTInput"] * len(example_inputs)
        and isinstance(wanted, list | tuple)
        and len(outputs) == len(wanted)
        and not any(use.mutates_data or use.mutates_metadata for use in metadata.input_info)
        and all(
            output.output_type.name == "non_alias" and not output.dynamic_dims
            for output in metadata.output_info
        )
    )
