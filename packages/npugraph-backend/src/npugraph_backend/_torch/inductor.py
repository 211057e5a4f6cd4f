"""Inductor's hook for device graphs, and its graph-tree manager for CUDA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def swap_cudagraphify(replacement: Callable[..., Any]) -> Callable[..., Any]:
    from torch._inductor import compile_fx

    replaced: Callable[..., Any] = compile_fx.cudagraphify
    compile_fx.cudagraphify = replacement
    return replaced


def trees() -> Any:
    from torch._inductor import cudagraph_trees

    return cudagraph_trees


def placeholder(name: str) -> Any:
    """How both managers name an input in their messages."""
    from torch._inductor.cudagraph_utils import PlaceholderInfo

    return PlaceholderInfo(name, None, [], None)
