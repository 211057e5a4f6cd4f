"""Dynamo's compiled frames, taken out of its cache so that many blocks can run them cheaply.

For each frame that it compiles, Dynamo leaves guards and rewritten bytecode. The guards check
modules by type and content, and `extra_guards` adds what their identity could change. So a block
that passes the guards of another block's frame may run that frame.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import config, eval_frame
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._functorch import config as autograd_config

from .._guards.check import Call, Check, Mismatch, in_users_terms
from .._guards.describe import NotPortableError
from .context import count_compiled_calls, inductor_flag
from .extra_guards import Traced, compiling_block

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
    # Gradients are reduced between blocks, so DDP has no need to split a block's graph.
    "optimize_ddp": False,
    # These two only cost time at each call.
    "record_runtime_overhead": False,
    "use_lamba_guard_for_object_aliasing": False,
}
# AOTAutograd then leaves a cache entry with forward and backward, which is what gets saved.
_WHOLE_ENTRIES = {
    "force_non_lazy_backward_lowering": True,
    "bypass_autograd_cache_key": True,
}
_NO_LIMIT = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
_TAG = "+regional"
_serials = itertools.count()
_cache_entries = eval_frame._debug_get_cache_entry_list


def _run(function: Any, block: Any, args: Any, kwargs: Any) -> Any:
    return function(block, *args, **kwargs)


class Variant:
    """A frame that compiled to one graph, with the guards that say when it may run."""

    def __init__(self, check: Check | None, code: CodeType, namespace: dict[str, Any]) -> None:
        self.check = check
        self.is_renamed = False
        self._is_discarded = False
        if check:
            self.accepts = check.accepts
        # The caller has paused Dynamo, so the wrappers that pause it again are left out.
        graphs = {name: without_disable(namespace[name]) for name in graph_names(code)}
        self.run = FunctionType(code, namespace | graphs)

    @property
    def valid(self) -> bool:
        return not self._is_discarded

    def discard(self) -> None:
        self._is_discarded = True

    def mismatch(self, call: Call) -> Mismatch:
        assert self.check
        return self.check.mismatch(call)


class TracedVariant(Variant):
    """One that this process has compiled."""

    def __init__(self, guards: Any, code: CodeType, source: FunctionType) -> None:
        self._guards, self._source = guards, source.__code__
        self.traced: Traced = guards.regional_traced
        self.accepts = guards.root.check
        # For blocks with PEFT adapters: their names, and the form in which these can be changed.
        self.adapters: tuple[str, ...] = ()
        self.template: Any = None
        super().__init__(self.traced.check, code, source.__globals__)

    @property
    def valid(self) -> bool:
        """False after `torch.compiler.reset()`, or once an object guarded by address has died."""
        # Before torch 2.16 guards point to their entry, which is much quicker than a search.
        if hasattr(self._guards, "cache_entry"):
            return self._guards.cache_entry is not None
        return any(entry.guard_manager is self._guards for entry in _cache_entries(self._source))

    def mismatch(self, call: Call) -> Mismatch:
        if self.check:
            return self.check.mismatch(call)
        result = self._guards.check_verbose(call)
        text = next(iter(result.verbose_code_parts), "?").split("  #")[0].splitlines()[0]
        return Mismatch(result.num_guards_executed, in_users_terms(text.strip()))


class _StoppedError(Exception):
    pass


class Frame:
    """A private copy of `_run` under `torch.compile`, with a Dynamo cache of its own."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        code = _run.__code__.replace(co_name=name, co_qualname=name)
        self._function = FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})
        # torch.compile removes some keys from the options that it is given.
        options = dict(settings["options"]) if settings.get("options") else None
        self._compiled = torch.compile(self._function, **{**settings, "options": options})
        # With `dynamic=True` every float would be a symbol, and most cost a second trace.
        self._settings = _SETTINGS | {"specialize_float": settings.get("dynamic") is not None}
        self._taken: list[CodeType] = []
        self._has_cuda_graphs = inductor_flag(settings, "triton.cudagraphs")

    def run(self, call: Call, symbolic: Collection[str], *, limited: bool) -> Any:
        """Run under Dynamo, which treats integer attributes named in `symbolic` as symbols."""
        from . import gradients  # Slow to import, and not needed to run loaded code.

        sources = [torch.compiler.config.dynamic_sources, *(rf".*\.{name}$" for name in symbolic)]
        own = {
            "dynamic_sources": ",".join(filter(None, sources)),
            # The keys of torch's caches do not say whether a backward reuses its saved tensors.
            "cache_key_tag": torch.compiler.config.cache_key_tag.removesuffix(_TAG) + _TAG,
        }
        if self._has_cuda_graphs:
            count_compiled_calls(-1)  # The call below is one block's, and must not start a step.
        with (
            compiling_block(),
            gradients.corrected(),
            autograd_config.patch(_WHOLE_ENTRIES),
            config.patch(self._settings if limited else self._settings | _NO_LIMIT),
            torch.compiler.config.patch(own),  # type: ignore[attr-defined]
        ):
            return self._compiled(*call.values())

    def compile_only(self, call: Call, symbolic: Collection[str]) -> TracedVariant:
        """The frame needs `fullgraph`. It is stopped where it would call its graph."""
        namespace, compiled = self._function.__globals__, {}

        def stop(*_: object) -> None:
            raise _StoppedError

        def disarm(_old: CodeType, new: CodeType) -> None:
            compiled.update({name: namespace[name] for name in graph_names(new)})
            namespace.update(dict.fromkeys(compiled, stop))

        try:
            with register_bytecode_hook(disarm):
                self.run(call, symbolic, limited=False)
        except _StoppedError:
            namespace.update(compiled)
            return self.take_variants()[0]
        raise NotPortableError("Dynamo found no operations in it")

    def take_variants(self) -> list[TracedVariant]:
        """The frames without a graph break that have been compiled since the last call."""
        variants = []
        for entry in _cache_entries(self._function.__code__):
            code = entry.code
            broken = any(name.startswith("__resume_at") for name in code.co_names)
            if graph_names(code) and not broken and not any(code is c for c in self._taken):
                self._taken.append(code)
                variants.append(TracedVariant(entry.guard_manager, code, self._function))
        return variants


def check_settings(settings: Mapping[str, Any]) -> None:
    """Raise what `torch.compile` raises for these settings."""
    Frame("check", {k: v for k, v in settings.items() if k != "recompile_limit"})


def unique_name(label: str) -> str:
    """A name for frames that may learn from each other which sizes vary. Dynamo goes by name."""
    return f"{label}_{next(_serials)}"


def graph_names(code: CodeType) -> list[str]:
    return [name for name in code.co_names if name.startswith("__compiled_fn")]


def without_disable(function: Any) -> Any:
    """The function without the wrappers that pause Dynamo around it."""
    while getattr(function, "_torchdynamo_disable", False):
        # functools.wraps copies these attributes to other wrappers, which must stay.
        if getattr(function, "_torchdynamo_wrapper_id", None) != id(function):
            break
        function = function._torchdynamo_orig_callable
    return function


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
