"""A graph that AOTAutograd and Inductor have compiled, forward and backward, to and from bytes.

AOTAutograd's cache entry has what its wrappers need, and names Inductor's entries for the code.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._common.text import error_line
from .._guards.describe import NotPortableError
from . import direct, kernels
from .frames import without_disable


def pack(compiled: Any) -> bytes:
    serialize = getattr(compiled, "serialize", None)
    entry = copy.copy(serialize()) if serialize else None
    if entry is None or not hasattr(entry.compiled_fw, "fx_graph_cache_info"):
        raise NotPortableError("it is not in Inductor's caches, which hold only Inductor's code")
    parts = [_pack_part(part) for part in (entry.compiled_fw, entry.compiled_bw) if part]
    packed = {"parts": parts, "direct": getattr(compiled, "direct", None)}
    if entry.compiled_bw:
        backward = entry.compiled_bw
        packed["backward"] = backward.backward_state_indices, backward.num_symints_saved_for_bw_
    entry.compiled_fw = entry.compiled_bw = None
    entry.aot_joint_graph_str = entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
    # These only add to an error message, and hold the paths and lines of the user's source.
    entry.runtime_metadata = copy.copy(entry.runtime_metadata)
    entry.runtime_metadata.tangent_source_stack_traces = None
    try:
        return pickle.dumps({**packed, "entry": pickle.dumps(entry)})
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise NotPortableError(f"its graph cannot be pickled: {error_line(error)}") from error


def _pack_part(part: Any) -> Any:
    from torch._inductor.codecache import FxGraphCache

    graph, *_ = FxGraphCache.find_guarded_entry(
        part.fx_graph_cache_info[0], True, None, lambda g, _: g == part.fx_graph_guard_expr, []
    )
    if graph is None:
        raise NotPortableError("its code is no longer in Inductor's cache folder")
    if graph.frozen_param_names or graph.torchbind_constants:
        raise NotPortableError("its code holds weights or other objects")
    return kernels.pack(graph) if is_for_cpu(graph) else graph


def is_for_cpu(graph: Any) -> bool:
    return set(graph.device_types) <= {"cpu"}


def unpack(data: bytes) -> Callable[..., Any]:
    """Call this where the graph's guards hold: the wrappers take autocast's state as it is now."""
    packed = pickle.loads(data)
    if packed["direct"]:
        return direct.calling(kernels.unpack(packed["parts"][0]), *packed["direct"])

    from torch._functorch._aot_autograd import aot_autograd_result as results

    entry = pickle.loads(packed["entry"])
    forward, *backward = packed["parts"]
    is_built = isinstance(forward, dict)
    entry.compiled_fw = _Built(forward) if is_built else results.BundledCompiledForward(forward)
    for part in backward:
        indices, sizes = packed["backward"]
        entry.compiled_bw = (
            _Built(part, indices, sizes)
            if isinstance(part, dict)
            else results.BundledCompiledBackward(part, indices, sizes)
        )
    return without_disable(results.deserialize_bundled_cache_entry(entry))  # type: ignore[no-any-return]


@dataclass
class _Built:
    """Stands in a cache entry where torch would load Inductor's code, and build it."""

    packed: dict[str, Any]
    backward_state_indices: list[int] | None = None
    num_symints_saved_for_bw_: int = 0

    def load(self, _inputs: object) -> Any:
        return kernels.unpack(self.packed)

    def post_compile(self, call: Any, _settings: object) -> Any:
        if self.backward_state_indices is None:
            return call
        return torch.compiler.disable(call)


def has_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return True
