"""Inductor with its C++ wrapper, which is the default for a block on a CPU.

The wrapper is the code that allocates buffers and calls kernels. In Python it costs about as much
as a block's guards. In C++ it also needs one run of the compiler, not one for each kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import BackendCompilerFailed

from .._common.text import error_line
from .._warning import warn

# With torch 2.11's C++ wrapper, a failed Cholesky factorisation raises no error.
SUPPORTED = torch.__version__ >= "2.13"
# Options with which the user has chosen how the graph is wrapped.
_DECIDING = {"cpp_wrapper", "fx_wrapper", "use_aoti", "freezing"}


def settings_for(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """These settings of `torch.compile` with the C++ wrapper, unless they ask for anything else."""
    from torch._inductor import config

    default = getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
    options = {name.replace("-", "_") for name in settings.get("options") or ()}
    if (
        not SUPPORTED
        or (settings.get("backend") or default) != "inductor"
        or settings.get("mode") not in (None, "default")
        or options & _DECIDING
        or any(getattr(config, name, False) for name in _DECIDING)
    ):
        return settings
    return {**settings, "backend": inductor}


def inductor(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **name: str,
) -> Callable[..., Any]:
    from .direct import without_wrappers

    def compile_with(cpp_wrapper: bool) -> Any:
        chosen = {**(options or {}), "cpp_wrapper": cpp_wrapper}
        return torch._TorchCompileInductorWrapper(None, chosen, None, **name)(graph, inputs)

    try:
        return without_wrappers(compile_with(cpp_wrapper=True), inputs)
    except BackendCompilerFailed as error:
        reason = error_line(error.inner_exception)
    compiled: Callable[..., Any] = compile_with(cpp_wrapper=False)
    warn(f"a block runs with Inductor's slower Python wrapper, as the C++ one failed: {reason}")
    return compiled
