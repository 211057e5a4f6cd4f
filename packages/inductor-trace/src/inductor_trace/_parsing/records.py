"""The names of torch's structured records, for both a live compile and a `TORCH_TRACE` log."""

from __future__ import annotations

from collections.abc import Callable

from .._format import layout

SPAN = "chromium_event"
STRING = "str"
TORCH_VERSION = "torch_version"
DYNAMO_START = "dynamo_start"
GRAPH_BREAK = "dynamo_graph_break_reason"
ERROR = "dynamo_error"
RECOMPILE = "recompile_reasons"
FIXED_SIZE = "symbolic_shape_specialization"
CACHE_BYPASSES = "aotautograd_cache_bypass", "fx_graph_cache_bypass"
GUARDS = "dynamo_cpp_guards_str"
DYNAMO_GRAPH = "dynamo_output_graph"
PRE_GRAD_GRAPH = "before_pre_grad_graph"
AOT_KERNEL_CODE = "inductor_aot_kernel_code"
NODE_MAPPINGS = "inductor_provenance_tracking_node_mappings"
KERNEL_STACKS = "inductor_provenance_tracking_kernel_stack_traces"
METRICS, BACKWARD_METRICS = "compilation_metrics", "bwd_compilation_metrics"

# The file that each text goes to. Torch has renamed some of these records between versions.
FX_GRAPH_FILES = {
    "fx_graph_runnable": layout.RUNNABLE,
    "before_post_grad_graph": layout.READABLE,
    "inductor_post_grad_graph": layout.TRANSFORMED,
    "after_post_grad_graph": layout.TRANSFORMED,
}
GRAPH_FILES = {
    **FX_GRAPH_FILES,
    "inductor_output_code": layout.PYTHON_CODE,
    "inductor_aot_wrapper_code": layout.CPP_CODE,
    "inductor_aot_code": layout.CPP_CODE,
}
# The kind of graph that each of AOTAutograd's records holds.
AOT_GRAPHS = {f"aot_{kind}_graph": kind for kind in ("forward", "backward", "inference")}
IS_CACHE_HIT = {
    "fx_graph_cache_hit": True,
    "fx_graph_cache_miss": False,
    "fx_graph_cache_bypass": False,
}


def name_of(key: str, metadata: Callable[[], object]) -> str:
    """A record is named by its key, except that an artifact's name is in its metadata."""
    if key in ("artifact", "graph_dump") and isinstance(found := metadata(), dict):
        return str(found.get("name", key))
    return key
