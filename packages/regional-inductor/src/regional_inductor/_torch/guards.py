"""Dynamo's compiled frames, taken out of its cache so that many blocks can run them cheaply.

For each frame that it compiles, Dynamo leaves guards and rewritten bytecode. The guards check
modules by type and content, and `extra_guards` adds what their identity could change. So a block
that passes the guards of another block's frame may run that frame.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config, eval_frame

from . import gradients
from .context import count_compiled_calls, inductor_flag
from .extra_guards import adding_guards

# The arguments of `_run`, by name: the form in which guards take them.
Call = dict[str, Any]

pause_dynamo: Callable[[Any], Any] = set_eval_frame

# Dynamo's defaults skip some guards, on the assumption that a frame meets one unchanging module.
_FULL_GUARDS = {
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
}
_SETTINGS = {
    **_FULL_GUARDS,
    # As a graph input, a float that Inductor has to fix after all is left without a guard.
    "specialize_float": True,
    # Gradients are reduced between blocks, so DDP has no need to split a block's graph.
    "optimize_ddp": False,
    # These two only cost time at each call.
    "record_runtime_overhead": False,
    "use_lamba_guard_for_object_aliasing": False,
}
_NO_LIMIT = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
_serials = itertools.count()
_cache_entries = eval_frame._debug_get_cache_entry_list


def _run(function: Any, block: Any, args: Any, kwargs: Any) -> Any:
    return function(block, *args, **kwargs)


class Variant:
    """A frame that compiled to one graph, with the guards that say when it may run."""

    __slots__ = ("_source", "accepts", "guards", "run")

    def __init__(self, guards: Any, code: CodeType, source: FunctionType) -> None:
        namespace = source.__globals__
        self._source = source.__code__
        self.guards = guards
        self.accepts: Callable[[Call], bool] = guards.root.check
        # The caller has paused Dynamo, so the wrappers that pause it again are left out.
        graphs = {name: without_disable(namespace[name]) for name in _graph_names(code)}
        self.run = FunctionType(code, namespace | graphs)

    @property
    def valid(self) -> bool:
        """False after `torch.compiler.reset()`, or once an object guarded by address has died."""
        # Before torch 2.16 guards point to their entry, which is much quicker than a search.
        if hasattr(self.guards, "cache_entry"):
            return self.guards.cache_entry is not None
        return any(entry.guard_manager is self.guards for entry in _cache_entries(self._source))


def nearest_failed_guard(variants: Collection[Variant], call: Call) -> str:
    """The guard that `call` fails in the variant that it comes closest to, in the user's terms."""
    results = [variant.guards.check_verbose(call) for variant in variants]
    nearest = max(reversed(results), key=lambda result: result.num_guards_executed)
    return _plain_guard(nearest.verbose_code_parts[0]) if nearest.verbose_code_parts else ""


class Frame:
    """A private copy of `_run` under `torch.compile`, with a Dynamo cache of its own."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        code = _run.__code__.replace(co_name=name, co_qualname=name)
        self._function = FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
        # torch.compile removes some keys from the options that it is given.
        options = dict(settings["options"]) if settings.get("options") else None
        self._compiled = torch.compile(self._function, **{**settings, "options": options})
        self._taken: list[CodeType] = []
        self._has_cuda_graphs = inductor_flag(settings, "triton.cudagraphs")

    def run(self, call: Call, symbolic: Collection[str], *, limited: bool) -> Any:
        """Run under Dynamo, which treats integer attributes named in `symbolic` as symbols."""
        sources = [torch.compiler.config.dynamic_sources, *(rf".*\.{name}$" for name in symbolic)]
        if self._has_cuda_graphs:
            count_compiled_calls(-1)  # The call below is one block's, and must not start a step.
        with (
            adding_guards(),
            gradients.corrected(),
            config.patch(_SETTINGS if limited else _SETTINGS | _NO_LIMIT),
            torch.compiler.config.patch(dynamic_sources=",".join(filter(None, sources))),  # type: ignore[attr-defined]
        ):
            return self._compiled(*call.values())

    def take_variants(self) -> list[Variant]:
        """The frames without a graph break that have been compiled since the last call."""
        variants = []
        for entry in _cache_entries(self._function.__code__):
            code = entry.code
            broken = any(name.startswith("__resume_at") for name in code.co_names)
            if _graph_names(code) and not broken and not any(code is c for c in self._taken):
                self._taken.append(code)
                variants.append(Variant(entry.guard_manager, code, self._function))
        return variants


def check_settings(settings: Mapping[str, Any]) -> None:
    """Raise what `torch.compile` raises for these settings."""
    Frame("check", {k: v for k, v in settings.items() if k != "recompile_limit"})


def unique_name(label: str) -> str:
    """A name for frames that may learn from each other which sizes vary. Dynamo goes by name."""
    return f"{label}_{next(_serials)}"


def _graph_names(code: CodeType) -> list[str]:
    return [name for name in code.co_names if name.startswith("__compiled_fn")]


def without_disable(function: Any) -> Any:
    """The function without the wrappers that pause Dynamo around it."""
    while getattr(function, "_torchdynamo_disable", False):
        # functools.wraps copies these attributes to other wrappers, which must stay.
        if getattr(function, "_torchdynamo_wrapper_id", None) != id(function):
            break
        function = function._torchdynamo_orig_callable
    return function


def _plain_guard(text: str) -> str:
    text = text.split("  #")[0].splitlines()[0].strip()
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    text = re.sub(r"L\['kwargs'\]\['(\w+)'\]", r"\1", text)
    return re.sub(r"L\['(\w+)'\]", r"\1", text)


@contextmanager
def varying(dimensions: Collection[tuple[torch.Tensor, int]]) -> Iterator[None]:
    """Tell Dynamo that these dimensions will change, and leave the tensors as they were."""
    before = [(tensor, set(vars(tensor))) for tensor, _ in dimensions]
    for tensor, dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    try:
        yield
    finally:
        for tensor, names in before:
            for name in set(vars(tensor)) - names:
                if "dynamo" in name:
                    delattr(tensor, name)
