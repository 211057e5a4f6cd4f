"""The state of torch around a call, as far as it decides whether compiled code may run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import config, eval_frame
from torch._dynamo.comptime import comptime
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.mutation_guard import GenerationTracker
from torch.autograd import forward_ad
from torch.nn.modules import module

_GLOBAL_HOOKS = (
    module._global_forward_hooks,
    module._global_forward_pre_hooks,
    module._global_backward_hooks,
    module._global_backward_pre_hooks,
)
SETTINGS_ARE_THREAD_LOCAL = hasattr(torch.utils._config_module, "ContextVar")
_FORWARD_AD = "called in forward-mode differentiation"


def recompile_limit() -> int:
    return int(config.recompile_limit)


def why_cannot_run() -> str:
    """Why no variant may run now although its guards pass, if there is a reason."""
    if eval_frame._stance.stance == "force_eager":
        return "the compiler's stance is force_eager"
    if any(_GLOBAL_HOOKS):
        return "a hook is registered for all modules"
    # Compiled code would drop the tangents without an error.
    return _FORWARD_AD if forward_ad._current_level >= 0 else ""


def forward_hook_count(part: torch.nn.Module) -> int:
    return len(part._forward_hooks) + len(part._forward_pre_hooks)


def _is_fx_tracing() -> bool:
    is_tracing = torch.fx._symbolic_trace.is_fx_symbolic_tracing
    if not is_tracing():
        return False
    with compile_lock:  # Another thread's compile sets the same flag.
        return bool(is_tracing())


def why_cannot_compile() -> str:
    """Why nothing can be compiled in the present context, if there is a reason."""
    if torch.jit.is_tracing() or _is_fx_tracing():
        return "called by torch.jit.trace or torch.fx"
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "called inside a torch.func transform"
    for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
        if not mode.ignore_compile_internals():
            return f"called under the dispatch mode {type(mode).__name__}"
    return _FORWARD_AD if forward_ad._current_level >= 0 else ""


def count_compiled_calls(change: int) -> None:
    """CUDA graphs start a new step when this count moves, unless a backward is still to come.

    `cudagraph_mark_step_begin` would free that backward's saved tensors. It would also stop every
    other compiled function of the process from starting its own steps.
    """
    GenerationTracker.generation += change


def wait_for_other_threads() -> bool:
    """Wait while Dynamo compiles in another thread, and say whether it did."""
    if compile_lock.acquire(blocking=False):
        compile_lock.release()
        return False
    with compile_lock:
        return True


def in_checkpoint() -> bool:
    """Whether saved tensors go through hooks, as in a checkpoint and in its recomputation."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def checkpoint_hook() -> Any:
    """The hook through which the innermost checkpoint will ask for its forward to be recomputed."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    name = getattr(hooks[1], "__qualname__", "") if hooks else ""
    return hooks[1] if name.startswith("_checkpoint_hook.") else None


def in_reentrant_checkpoint() -> bool:
    """Whether this is inside the forward or the backward of an `autograd.Function`."""
    if torch.is_grad_enabled():
        return torch._C._current_graph_task_id() != -1 and not in_checkpoint()
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def inductor_flag(settings: Mapping[str, Any], name: str) -> bool:
    """Whether `torch.compile(**settings)` would run Inductor with the option `name` on."""
    from torch._inductor import config as inductor_config

    if settings.get("backend") not in (None, "inductor"):
        return False
    options = torch._inductor.list_mode_options(settings.get("mode") or "default")
    return bool(
        {**options, **(settings.get("options") or {})}.get(name, getattr(inductor_config, name))
    )


# Dynamo calls `at_trace_time(f)` as `f(context)` while it traces. Anywhere else it does nothing.
at_trace_time: Callable[[Callable[[Any], None]], None] = comptime
