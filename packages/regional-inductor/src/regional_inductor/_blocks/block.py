"""The forward of one block: run code of the group whose guards pass, or have more compiled."""

from __future__ import annotations

import copy
import itertools
import threading
from collections import Counter
from collections.abc import Hashable
from typing import Any, Self

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from .._torch import context, guards
from .._torch.context import why_cannot_run
from .._torch.guards import Call, Variant, pause_dynamo
from .._transformers import kv_cache
from .._transformers.checkpointing import run_checkpointed, starts_checkpoint
from .._transformers.kv_cache import is_cache, narrow
from .._transformers.output_hooks import HookPaths, OutputHookProxy, find_hook_paths
from .._transformers.stand_in import StandIn
from .._warning import warn
from .group import Group
from .patch_forward import Forward

# Dynamo is not thread-safe, and a thread that has waited finds the code that another has compiled.
_compiling = threading.RLock()
_PATIENCE_SECONDS = 2


class Block(Forward):
    def __init__(self, module: nn.Module, group: Group, constants: Hashable) -> None:
        super().__init__(module)
        self.group = group
        self.compiled_calls = 0
        self.fallbacks: Counter[str] = Counter()
        self._subgroup = group.subgroup(constants)
        self._variants: list[Variant] = []
        self._hook_paths: HookPaths = {}
        self._index_holder: nn.Module | None = None
        self._index_name = ""
        if group.indices:
            path, self._index_name = group.indices[0]
            self._index_holder = module.get_submodule(path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active or is_exporting():
            return self.plain(*args, **kwargs)
        # Not `is_compiling`, which before torch 2.16 is also true while another thread compiles.
        if is_dynamo_compiling():
            context.at_trace_time(_warn_of_outer_compile)
            return self.plain(*args, **kwargs)
        function, block = self.unbound()
        if starts_checkpoint(function, block):
            return run_checkpointed(self._run, function, block, args, kwargs)
        return self._run(function, block, args, kwargs)

    def _run(self, function: Any, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = pause_dynamo(None)
        pending: list[Any] = []
        try:
            call = {"function": function, "block": block, "args": args, "kwargs": kwargs}
            self._prepare(call, pending)
            variant = None if why_cannot_run() else self._match(call)
            if variant is not None:
                self.compiled_calls += 1
                result = variant.run(*call.values())
            else:
                result = self._miss(call, pending)
        finally:
            for step in pending:
                step.finish()
            pause_dynamo(outer)
        if pending and type(result) is tuple:
            return _with_real_caches(result, pending)
        return result

    def _prepare(self, call: Call, pending: list[Any]) -> None:
        """Put stand-ins in the place of whatever would tie compiled code to this block."""
        if self._hook_paths and call["block"] is self.module:
            pending.append(OutputHookProxy(self.module, self._hook_paths))
            call["block"] = pending[-1].block
        index = getattr(self._index_holder, self._index_name, None)
        if type(index) is int:
            kwargs = call["kwargs"]
            for name, value in kwargs.items():
                if is_cache(type(value)):
                    kwargs[name] = narrow(value, index, pending)
            for position, value in enumerate(call["args"]):
                if is_cache(type(value)):
                    before, after = call["args"][:position], call["args"][position + 1 :]
                    call["args"] = (*before, narrow(value, index, pending), *after)

    def _match(self, call: Call) -> Variant | None:
        # With gradients the oldest match wins, so that a checkpoint recomputes with the same code.
        guess = None if torch.is_grad_enabled() else self._subgroup.latest
        if guess in self._variants and guess.accepts(call) and guess.valid:
            return guess
        others = (v for v in reversed(self.group.variants) if v not in self._variants)
        for variant in itertools.chain(self._variants, others):
            if variant.accepts(call) and variant.valid:
                if variant not in self._variants:
                    self._variants.append(variant)
                self._subgroup.latest = variant
                return variant
        return None

    def _miss(self, call: Call, pending: list[Any]) -> Any:
        if not (reason := context.why_cannot_compile() or why_cannot_run()):
            entry = self._subgroup.entry(_call_kind(call), infers_on_cpu=self._infers_on_cpu(call))
            # Every call of a block with a graph break comes here, and most compile nothing.
            if entry.fallback_reasons and context.SETTINGS_ARE_THREAD_LOCAL:
                return self._compile(call, pending)
            if _wait_for_turn():
                try:
                    return self._compile(call, pending)
                finally:
                    _compiling.release()
            reason = "another thread is still running a block that it has compiled"
        self.fallbacks[f"eager: {reason}"] += 1
        return _run_eager(call)

    def _compile(self, call: Call, pending: list[Any]) -> Any:
        if call["block"] is self.module and (paths := find_hook_paths(self.module)):
            self._hook_paths = paths
            pending.append(OutputHookProxy(self.module, paths))
            call["block"] = pending[-1].block
        if variant := self._match(call):
            self.compiled_calls += 1
            return variant.run(*call.values())

        self._variants = [variant for variant in self._variants if variant.valid]
        entry = self._subgroup.entry(_call_kind(call), infers_on_cpu=self._infers_on_cpu(call))
        cause = "" if entry.fallback_reasons else self._why_recompile(call)
        if not entry.fallback_reasons and len(self._variants) >= self.group.limit:
            reason = f"the block has reached the limit of {self.group.limit} compiles"
            if self.group.settings.get("fullgraph"):
                raise RuntimeError(f"{self.group.name}: {reason}, with fullgraph=True: {cause}")
            self._fall_back(f"eager: {reason}", cause)
            return _run_eager(call)

        static = self.group.settings.get("dynamic") is False
        arguments = () if static else (*call["args"], *call["kwargs"].values())
        with guards.varying(kv_cache.growing_dimensions(arguments)):
            result, new = self.group.run(entry, call, cause or "a part of a split block")
        self._variants += new
        if new:
            self.compiled_calls += 1
        else:
            self._fall_back(", and in part ".join(entry.fallback_reasons))
        return result

    def _infers_on_cpu(self, call: Call) -> bool:
        values = *call["args"], *call["kwargs"].values(), *self.module.parameters()
        devices = {value.device.type for value in values if isinstance(value, torch.Tensor)}
        return devices == {"cpu"} and not torch.is_grad_enabled()

    def _why_recompile(self, call: Call) -> str:
        known = self._variants or [variant for variant in self.group.variants if variant.valid]
        return guards.nearest_failed_guard(known, call) if known else "first call"

    def _fall_back(self, reason: str, detail: str = "") -> None:
        self.fallbacks[reason] += 1
        if reason not in self.group.warned:
            self.group.warned.add(reason)
            warn(
                f"{self.group.name} does not run as one compiled graph: {reason}. {detail}".strip()
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has its own weights and counts, and shares the compiled code."""
        clone = super().__deepcopy__(memo)
        clone.compiled_calls = 0
        clone.fallbacks = Counter()
        clone._variants = []
        clone._index_holder = copy.deepcopy(self._index_holder, memo)
        if not self.group.shared:
            clone.group = Group(self.group.name, self.group.settings, (), shared=False)
            clone._subgroup = clone.group.subgroup(())
        return clone


def _wait_for_turn() -> bool:
    """For a compile, wait as long as it takes. A block that runs may be waiting for this thread."""
    while not _compiling.acquire(timeout=_PATIENCE_SECONDS):
        if not context.wait_for_other_threads():
            return False
    return True


def _run_eager(call: Call) -> Any:
    return call["function"](call["block"], *call["args"], **call["kwargs"])


def _call_kind(call: Call) -> tuple[Any, ...]:
    """What most often decides whether a call meets a graph break."""
    block = call["block"]
    inner = list(block.modules())[1:] if isinstance(block, nn.Module) else []
    return (
        torch.is_grad_enabled(),
        getattr(block, "training", None),
        tuple(map(context.forward_hook_count, inner)),
        tuple(type(value) for value in (*call["args"], *call["kwargs"].values())),
    )


def _with_real_caches(result: tuple[Any, ...], pending: list[Any]) -> tuple[Any, ...]:
    real = {id(step.copy): step.original for step in pending if isinstance(step, StandIn)}
    return tuple(real.get(id(value), value) for value in result)


def _warn_of_outer_compile(_: object) -> None:
    warn(
        "an enclosing torch.compile traces every block of this model, at the cost of compiling it "
        "whole. Call the model directly, or give generate() disable_compile=True."
    )
