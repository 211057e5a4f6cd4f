"""Keeps transformers' output recorders from breaking a block's graph.

The first call with `output_hidden_states=True` or the like leaves a forward hook on modules
inside every block, for good. These hooks read a `ContextVar`, which Dynamo cannot trace, and they
only observe. So the compiled code gets a stand-in for the block: without the hooks while they
are idle, and otherwise with a hook that notes their arguments, for a replay after the call.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from typing import Any

from torch import nn

from .._torch import context
from .stand_in import StandIn

# The children that lead to a module with recorders, by name. A leaf is an empty dict.
HookPaths = dict[str, "HookPaths"]


def find_hook_paths(block: nn.Module) -> HookPaths:
    paths = {}
    for name, child in block._modules.items():
        # A hook of the user's must be called with the real module, never with a stand-in.
        if child is None or _has_other_hooks(child):
            continue
        below = find_hook_paths(child)
        if below or child._forward_hooks:
            paths[name] = below
    return paths


def _is_recorder(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _has_other_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or not all(map(_is_recorder, module._forward_hooks.values()))
    )


def _is_idle(hook: Any) -> bool:
    """Whether the recorder would ignore this call. When in doubt, it would not."""
    names = hook.__code__.co_freevars if inspect.isfunction(hook) else ()
    if "key" not in names or "_active_collector" not in hook.__globals__:
        return False
    wanted = hook.__globals__["_active_collector"].get()
    return not wanted or hook.__closure__[names.index("key")].cell_contents not in wanted


def _note(module: Any, args: Any, output: Any) -> None:
    module.regional_notes.append((module.regional_slot, args, output))


class OutputHookProxy:
    """`block` stands in for the given one during a call, and `finish` replays the recorders."""

    def __init__(self, block: nn.Module, paths: HookPaths) -> None:
        self._stand_ins: list[StandIn] = []
        self._recorded: list[nn.Module] = []
        self._notes: list[tuple[int, Any, Any]] = []
        self.block = self._copy(block, paths, {})

    def _copy(self, module: nn.Module, paths: HookPaths, replaced: dict[str, Any]) -> Any:
        if paths:
            children = replaced["_modules"] = module._modules.copy()
            for name, below in paths.items():
                child = children.get(name)
                if child is not None and not _has_other_hooks(child):
                    children[name] = self._copy(child, below, self._hooks_for(child))
        self._stand_ins.append(StandIn(module, replaced))
        return self._stand_ins[-1].copy

    def _hooks_for(self, module: nn.Module) -> dict[str, Any]:
        # A checkpoint recomputes when recording is over, and must meet the same code then.
        if all(map(_is_idle, module._forward_hooks.values())) and not context.in_checkpoint():
            return {"_forward_hooks": OrderedDict()}
        self._recorded.append(module)
        return {
            "_forward_hooks": OrderedDict({-1: _note}),
            "regional_notes": self._notes,
            "regional_slot": len(self._recorded) - 1,
        }

    def finish(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.finish()
        for slot, args, output in self._notes:
            module = self._recorded[slot]
            for hook in module._forward_hooks.values():
                hook(module, args, output)
