"""AOTAutograd, and what it knows of the graph being compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._guards import CompileContext, TracingContext

from .._report import Kind
from .basics import Operator

aten = torch.ops.aten
# These hold for any strides, which a hook on saved tensors may change.
_LAYOUT_FREE_VIEWS = {aten.detach.default, aten.alias.default, aten.t.default, aten.transpose.int}


def compile_with_autograd(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule, Kind], Any],
) -> Callable[..., Any]:
    def compile_forward(graph: fx.GraphModule, _: object) -> Any:
        # No backward here overwrites what was saved. Unless it knows, torch refuses `retain_graph`.
        _metadata().bw_donated_idxs = []
        return compiler(graph, "forward")

    backend = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=lambda graph, _: compiler(graph, "backward"),
        inference_compiler=lambda graph, _: compiler(graph, "inference"),
        partition_fn=_partition,
        # Writes to inputs stay in the graph, and so are recorded too.
        keep_inference_input_mutations=True,
    )
    # By default the backward is traced under the forward's autocast, also where that was off.
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        return backend(module, example_inputs)  # type: ignore[no-any-return]


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    nodes = joint.graph.nodes
    if not any("recompute" in node.meta or _writes(node) for node in nodes):
        _take_views_again(joint.graph)
    return default_partition(joint, *args, **kwargs)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and bool(node.target._schema.is_mutable)


def _take_views_again(joint: fx.Graph) -> None:
    """Let the backward make its own views: they are free in a replay, and saved tensors are not."""
    copies: dict[fx.Node, fx.Node] = {}

    def in_backward(node: fx.Node) -> fx.Node:
        if not (
            node.meta.get("partitioner_tag") == "is_forward" and node.target in _LAYOUT_FREE_VIEWS
        ):
            return node
        if node not in copies:
            copies[node] = joint.node_copy(node, in_backward)
            copies[node].meta["partitioner_tag"] = "is_backward"
        return copies[node]

    for user in list(joint.nodes):
        if user.op == "call_function" and user.meta.get("partitioner_tag") == "is_backward":
            with joint.inserting_before(user):
                for source in user.all_input_nodes:
                    if (view := in_backward(source)) is not source:
                        user.replace_input_with(source, view)
    for node in reversed(copies):
        if not node.users:
            joint.erase_node(node)


def frame_name() -> str:
    """The function that Dynamo is compiling, with the id that its logs use."""
    context = TracingContext.try_get()
    codes = context.traced_code if context else []
    own = codes[:1]
    if own and own[0].co_name.startswith(("inner", "wrap")):  # Dynamo's wrapper, or a decorator
        # The others are listed as they return, so the outermost comes last.
        own = [code for code in reversed(codes) if code.co_name == "forward"] or codes[::-1]
    name = own[0].co_qualname.rpartition("<locals>.")[2] if own else "graph"
    compile_id = CompileContext.current_compile_id()
    return name if compile_id is None else f"{name} [{compile_id}]"


def _metadata() -> Any:
    context = TracingContext.try_get()
    return context.fw_metadata if context else None


def static_inputs() -> list[int]:
    """Parameters, buffers, and what the user has marked with `mark_static_address`."""
    metadata = _metadata()
    return list(metadata.static_input_indices) if metadata else []


def saved_outputs(forward: fx.Graph) -> list[int]:
    """The outputs that only the backward gets."""
    kinds = forward.find_nodes(op="output")[0].meta.get("desc") or []
    return [i for i, kind in enumerate(kinds) if type(kind).__name__.startswith("SavedForBackward")]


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
