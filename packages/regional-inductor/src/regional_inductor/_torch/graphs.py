"""What the nodes of Dynamo's and AOTAutograd's graphs mean, and what their inputs are like."""

from __future__ import annotations

import copy
import itertools
import operator
import re
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Source locations survive a move to another graph. Example values belong to the old trace.
_SOURCE_META = ("stack_trace", "nn_module_stack", "source_fn_stack")
_PRECISIONS = list(itertools.product(("cuda", "mkldnn"), ("matmul", "conv")))
_STATE_CHANGE = re.compile(
    r"_(enter|exit|set)_|_nesting$|_sdpa_kernel|_backend_from_string|_saved_tensors_hooks"
    r"|_dynamic_layer_stack|_record_function|^set_"
)


def operator_name(node: fx.Node) -> str | None:
    """The name of the higher-order operator that the node calls, if it calls one."""
    return node.target.name() if isinstance(node.target, HigherOrderOperator) else None


def nodes_after(graph: fx.Graph, anchor: fx.Node | None) -> list[fx.Node]:
    """The nodes that follow `anchor`, which may have been erased since; all of them for None."""
    while anchor is not None and anchor._erased:
        anchor = anchor.prev
    return list(itertools.takewhile(lambda node: node is not anchor, reversed(graph.nodes)))[::-1]


def attribute(owner: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(owner)


def subgraph_of(owner: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    value = attribute(owner, node) if node.op == "get_attr" else None
    return value if isinstance(value, fx.GraphModule) else None


def checkpoint_context(body: fx.GraphModule) -> Any:
    """The `context_fn` of a selective checkpoint, which Dynamo keeps beside the body's nodes."""
    return body.meta.get("_checkpoint_context_fn")


def source_meta(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _SOURCE_META if key in node.meta}


def detached_copy(module: fx.GraphModule) -> fx.GraphModule:
    clone = copy.deepcopy(module)
    for part in clone.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.meta = source_meta(node)
    return clone


def example_value(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def static_shape(node: fx.Node) -> Hashable:
    """A tensor's sizes, with None for the symbolic ones. None for a symbolic integer."""
    value = example_value(node)
    if isinstance(value, torch.Tensor):
        return tuple(size if isinstance(size, int) else None for size in value.shape)
    return None if isinstance(value, torch.SymInt) else "constant"


def is_float_input(node: fx.Node) -> bool:
    """Dynamo passes a float that varies as a tensor, and reads it where it is first used."""
    value = example_value(node)
    is_read = node.op == "call_method" and node.target == "item"
    from_input = is_read and node.all_input_nodes[0].op == "placeholder"
    return from_input and isinstance(value, torch.SymFloat) and value.node.has_hint()


def changes_state(node: fx.Node) -> bool:
    """Whether the node is one half of a `with` block, such as `no_grad` or `autocast`."""
    name = getattr(node.target, "__name__", "")
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return node.op == "call_function" and not is_aten and bool(_STATE_CHANGE.search(name))


def is_backward(graph: fx.GraphModule) -> bool:
    return any(
        node.name.startswith("tangents") for node in graph.graph.find_nodes(op="placeholder")
    )


def ambient_state() -> Hashable:
    """The global switches that tracing builds into a graph."""
    autocast = torch._C._is_any_autocast_enabled() and tuple(
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in ("cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu"))
    )
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast,
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        *itertools.starmap(torch._C._get_fp32_precision_getter, _PRECISIONS),  # type: ignore[attr-defined]
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
    )


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensor_traits(tensor: torch.Tensor) -> Hashable:
    """All that compiled code depends on in a tensor, besides its sizes and strides."""
    kind: Hashable = None
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        kind = type(tensor)
        if is_traceable_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            parts = [getattr(tensor, name) for name in names]
            inner = [(tensor_traits(p), p.shape, p.stride()) for p in parts if torch.is_tensor(p)]
            kind = kind, repr(context), *inner
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    return kind, tensor.dtype, tensor.device, tensor.dim(), flags


def attach(owner: torch.nn.Module, prefix: str, module: torch.nn.Module) -> str:
    """Add a submodule under a new name, and return that."""
    name = f"{prefix}_{len(owner._modules)}"
    owner.add_module(name, module)
    return name
