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

from .._guards.check import Call, Mismatch
from .._guards.snapshot import BlockChecks
from .._torch import context, packing
from .._torch.context import why_cannot_run
from .._torch.frames import Variant, pause_dynamo
from .._transformers.checkpointing import run_checkpointed, starts_checkpoint
from .._transformers.kv_cache import is_cache, narrow
from .._transformers.output_hooks import HookPaths, OutputHookProxy, find_hook_paths
from .._transformers.stand_in import StandIn
from .._warning import warn
from .group import Group, is_on_cpu
from .patch_forward import Forward
from .pending import Pending, rough_shapes

# Dynamo is not thread-safe, and a thread that has waited finds the code that another has compiled.
_compiling = threading.RLock()
_PATIENCE_SECONDS = 2
# Real models have up to three kinds of block in a row, such as the first, odd and even ones.
_UNSHARED_IN_A_ROW = 4
_NOT_WHOLE = "does not run as one compiled graph"
_REENTRANT = "a reentrant checkpoint could recompute it with other code; use use_reentrant=False"


class _Eager(str):
    """In the place of a result: why the call is to run eager."""

    __slots__ = ()


class Block(Forward):
    def __init__(
        self, module: nn.Module, group: Group, constants: Hashable, pending: Pending | None = None
    ) -> None:
        super().__init__(module)
        self.group = group
        self.pending = pending
        self.compiled_calls = 0
        self.fallbacks: Counter[str] = Counter()
        self._subgroup = group.subgroup(constants)
        self._variants: list[Variant] = []
        self._checks = BlockChecks(module)
        self._hook_paths: HookPaths = {}
        self._index_holder: nn.Module | None = None
        self._index_name = ""
        if group.indices:
            path, self._index_name = group.indices[0]
            self._index_holder = module.get_submodule(path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not `is_compiling`, which before torch 2.16 is also true while another thread compiles.
        if is_dynamo_compiling():
            if self.active:
                context.at_trace_time(_warn_of_outer_compile)
            return self.plain(*args, **kwargs)
        if not self.active or is_exporting():
            return self.plain(*args, **kwargs)
        function, block = self.unbound()
        if starts_checkpoint(function, block):
            return run_checkpointed(self._run, function, block, args, kwargs)
        return self._run(function, block, args, kwargs)

    def _run(self, function: Any, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = pause_dynamo(None)
        stand_ins: list[Any] = []
        try:
            call = {"function": function, "block": block, "args": args, "kwargs": kwargs}
            self._prepare(call, stand_ins)
            # Its forward runs without gradients and its backward with, so they switch apart.
            if self.pending and context.in_reentrant_checkpoint():
                result = self._eager(call, self._warn_of_eager(_REENTRANT))
            elif not why_cannot_run() and (variant := self._match(call)):
                self.compiled_calls += 1
                result = variant.run(*call.values())
            else:
                result = self._miss(call, stand_ins)
                if type(result) is _Eager:
                    result = self._eager(call, result)
        finally:
            for step in stand_ins:
                step.finish()
            pause_dynamo(outer)
        if stand_ins and type(result) is tuple:
            return _with_real_caches(result, stand_ins)
        return result

    def _prepare(self, call: Call, stand_ins: list[Any]) -> None:
        """Put stand-ins in the place of whatever would tie compiled code to this block."""
        if self._hook_paths and call["block"] is self.module:
            stand_ins.append(OutputHookProxy(self.module, self._hook_paths))
            call["block"] = stand_ins[-1].block
        index = getattr(self._index_holder, self._index_name, None)
        if type(index) is int:
            kwargs = call["kwargs"]
            for name, value in kwargs.items():
                if is_cache(type(value)):
                    kwargs[name] = narrow(value, index, stand_ins)
            for position, value in enumerate(call["args"]):
                if is_cache(type(value)):
                    before, after = call["args"][:position], call["args"][position + 1 :]
                    call["args"] = (*before, narrow(value, index, stand_ins), *after)

    def _match(self, call: Call) -> Variant | None:
        accepts = self._checks.accepts
        # With gradients the oldest match wins, so that a checkpoint recomputes with the same code.
        guess = None if torch.is_grad_enabled() else self._subgroup.latest
        if guess in self._variants and accepts(guess, call) and guess.valid:
            return guess
        others = (v for v in reversed(self.group.variants) if v not in self._variants)
        for variant in itertools.chain(self._variants, others):
            if accepts(variant, call) and variant.valid:
                if variant not in self._variants:
                    self._keep(variant)
                    self.group.unshared = 0
                self._subgroup.latest = variant
                return variant
        return None

    def _keep(self, *new: Variant) -> None:
        self._variants = [*(variant for variant in self._variants if variant.valid), *new]
        self._checks.keep_only(self._variants)

    def _miss(self, call: Call, stand_ins: list[Any]) -> Any:
        if reason := context.why_cannot_compile() or why_cannot_run():
            return _Eager(reason)
        on_cpu = is_on_cpu(call, self.module)
        # Every call of a block with a graph break comes here, and most compile nothing.
        is_split = self._subgroup.has_fallen_back(_call_kind(call), on_cpu=on_cpu)
        if is_split and context.SETTINGS_ARE_THREAD_LOCAL:
            return self._find_code(call, stand_ins, on_cpu=on_cpu)
        if not _wait_for_turn():
            return _Eager("another thread is still running a block that it has compiled")
        try:
            return self._find_code(call, stand_ins, on_cpu=on_cpu)
        finally:
            _compiling.release()

    def _find_code(self, call: Call, stand_ins: list[Any], *, on_cpu: bool) -> Any:
        """Run the call with code that exists or is compiled now, or say why it is to run eager."""
        if call["block"] is self.module and (paths := find_hook_paths(self.module)):
            self._hook_paths = paths
            stand_ins.append(OutputHookProxy(self.module, paths))
            call["block"] = stand_ins[-1].block
        kind = _call_kind(call)
        if self._subgroup.has_fallen_back(kind, on_cpu=on_cpu) and not self._match(call):
            return self._compile(call, "a part of a split block", on_cpu=on_cpu)
        job = self._subgroup, kind, rough_shapes((*call["args"], *call["kwargs"].values()))
        if self.pending and (reason := self.pending.why_eager(job)):
            return _Eager(reason)
        found = self._match(call) or self.group.adopt(call)
        if isinstance(found, Variant):
            if found not in self._variants:
                self._keep(found)
            self.compiled_calls += 1
            return found.run(*call.values())

        cause = self._cause(call, found)
        if reason := self._why_not_compile(cause, on_cpu=on_cpu):
            return _Eager(self._warn_of_eager(reason, cause))
        if self.group.loaded:
            self.group.warn_once("is compiled anew, as the loaded code does not fit", cause)
        if self.pending:
            return _Eager(self.pending.submit(job, call, self._subgroup.name, cause, on_cpu=on_cpu))
        return self._compile(call, cause, on_cpu=on_cpu)

    def _cause(self, call: Call, of_templates: list[Mismatch]) -> str:
        self._keep()
        known = self._variants or [variant for variant in self.group.variants if variant.valid]
        mismatches = [*of_templates, *(variant.mismatch(call) for variant in known)]
        return max(mismatches).reason if mismatches else "first call"

    def _why_not_compile(self, cause: str, *, on_cpu: bool) -> str:
        if sum(not variant.is_renamed for variant in self._variants) >= self.group.limit:
            reason = f"the block has reached the limit of {self.group.limit} compiles"
        elif self.group.loaded and on_cpu and not packing.has_compiler():
            reason = "the loaded code does not fit, and there is no C++ compiler"
        else:
            return ""
        if self.group.settings.get("fullgraph"):
            raise RuntimeError(f"{self.group.name}: {reason}, with fullgraph=True: {cause}")
        return reason

    def _compile(self, call: Call, cause: str, *, on_cpu: bool) -> Any:
        entry = self._subgroup.entry(_call_kind(call), on_cpu=on_cpu)
        result, new = self.group.run(entry, call, cause)
        if not new:
            reason = ", and in part ".join(entry.fallback_reasons)
            self.fallbacks[reason] += 1
            self.group.note_gap(f"{_NOT_WHOLE}: {reason}")
            return result
        self.compiled_calls += 1
        self.group.unshared = 1 if self._variants else self.group.unshared + 1
        self._keep(*new)
        if self.group.unshared == _UNSHARED_IN_A_ROW:
            self.group.warn_once("is compiled for each block, as they cannot share code", cause)
        return result

    def _warn_of_eager(self, reason: str, cause: str = "") -> str:
        self.group.note_gap(f"{_NOT_WHOLE}: eager: {reason}", cause)
        return reason

    def _eager(self, call: Call, reason: str) -> Any:
        self.fallbacks[f"eager: {reason}"] += 1
        if self.pending:
            self.pending.note_eager_call()
        return call["function"](call["block"], *call["args"], **call["kwargs"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has its own weights and counts, and shares the compiled code."""
        clone = super().__deepcopy__(memo)
        clone.compiled_calls = 0
        clone.fallbacks = Counter()
        clone._variants = []
        clone._checks = BlockChecks(clone.module)
        clone._index_holder = copy.deepcopy(self._index_holder, memo)
        if not self.group.shared:
            clone.group = Group(self.group.name, self.group.given_settings, (), shared=False)
            clone._subgroup = clone.group.subgroup(())
        return clone


def _wait_for_turn() -> bool:
    """For a compile, wait as long as it takes. A block that runs may be waiting for this thread."""
    while not _compiling.acquire(timeout=_PATIENCE_SECONDS):
        if not context.wait_for_other_threads():
            return False
    return True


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


def _with_real_caches(result: tuple[Any, ...], stand_ins: list[Any]) -> tuple[Any, ...]:
    real = {id(step.copy): step.original for step in stand_ins if isinstance(step, StandIn)}
    return tuple(real.get(id(value), value) for value in result)


def _warn_of_outer_compile(_: object) -> None:
    if is_exporting():  # Asked here, since in traced code torch 2.11 always says yes.
        return
    warn(
        "an enclosing torch.compile traces every block of this model, at the cost of compiling it "
        "whole. Call the model directly, or give generate() disable_compile=True."
    )
