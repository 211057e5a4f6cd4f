"""torch_npu's private modules. Most only note in `npu.events` what is asked of them."""

import sys
import types
from pathlib import Path

import torch

from . import memory, npu


def _module(name, **contents):
    module = sys.modules[f"torch_npu.{name}"] = types.ModuleType(f"torch_npu.{name}")
    vars(module).update(contents)
    return module


def _note(event):
    return lambda *args: npu.events.append(event)


def _npugraphify_impl(model, inputs, static_input_idxs, **settings):
    npu.events.append(("tree", static_input_idxs, settings))
    return model


def _resolve_plan(plan, inputs):
    def value_of(source):
        if source["kind"] == "list":
            return [value_of(item) for item in source["items"]]
        return inputs[source["index"]] if source["kind"] == "input" else source.get("value")

    return [{key: value_of(source) for key, source in call["updates"].items()} for call in plan]


class _StaticKernelCompiler:
    def __init__(self, build_dir=None):
        self.result_root = Path(build_dir or Path.cwd()) / "kernel_aot_optimization_build_outputs"
        self.result_root.mkdir(exist_ok=True)

    def __enter__(self):
        npu.events.append(("dump", npu.is_current_stream_capturing(), self.result_root))

    def __exit__(self, *error):
        pass


C = _module(
    "_C",
    _construct_storage_from_data_pointer=torch._C._construct_storage_from_data_pointer,
    _construct_NPU_Tensor_From_Storage_And_Metadata=memory.tensor_from_metadata,
)
_module(
    "npu._graph_tree",
    npugraphify_impl=_npugraphify_impl,
    reset_npugraph_trees=_note("reset trees"),
    get_manager=_note("manager"),
)
_module("npu._graph_tree_state", mark_step_begin=_note("step"))
_module("npu._aclgraph_update_plan.resolver", resolve_aclgraph_update_plan=_resolve_plan)
_module("npu.utils", _is_gte_cann_version=lambda version: True)
_module("_inductor.npu_static_kernel", StaticKernelCompiler=_StaticKernelCompiler)
_module("utils._dynamo", _lazy_dynamo_setup=_note("dynamo"), _lazy_inductor_setup=_note("inductor"))
