"""The boxed calling convention.

A boxed function takes one list and empties it. Its caller then holds no reference to the
arguments, so a backward can free each saved tensor after its last use.
"""

from __future__ import annotations

import functools
import operator
import types
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import fx

from . import _graphs
from ._torch import basics

__all__ = [
    "call_func_at_runtime_with_args",
    "get_autocast_states",
    "make_boxed_compiler",
    "make_boxed_func",
    "normalize_as_list",
]

_P = ParamSpec("_P")
Boxed = Callable[[list[Any]], Any]


class _Autocast(NamedTuple):
    enabled: bool
    dtype: torch.dtype
    cache_enabled: bool


def make_boxed_func(f: Callable[..., Any]) -> Boxed:
    """Return `f` in the boxed convention; one that is boxed already is returned as it is.

    For a `GraphModule`, or its `forward`, each argument is released after its last use. The module
    is not changed, and later edits of its graph are not seen.
    """
    if _is_boxed(f):
        return f
    if not callable(f):
        raise TypeError(f"only a callable can be boxed, not {f!r}")
    gm: Any = f
    if isinstance(f, types.MethodType) and f.__name__ in ("forward", "_lazy_forward"):
        gm = f.__self__
    if isinstance(gm, fx.GraphModule) and _is_boxed(gm):
        return gm
    if isinstance(gm, fx.GraphModule) and _takes_only_its_inputs(gm):
        boxed = _boxed_graph(gm)
    else:

        def boxed(args: list[Any]) -> Any:
            values = tuple(args)
            args.clear()
            return f(*values)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def make_boxed_compiler(compiler: Callable[_P, Callable[..., Any]]) -> Callable[_P, Boxed]:
    """Return a compiler that takes the same arguments, and boxes its result."""

    @functools.wraps(compiler)
    def boxing(*args: _P.args, **kwargs: _P.kwargs) -> Boxed:
        return make_boxed_func(compiler(*args, **kwargs))

    return boxing


def call_func_at_runtime_with_args(
    f: Callable[..., Any], args: Sequence[Any], steal_args: bool = False, disable_amp: bool = False
) -> list[Any]:
    """Call a compiled function, boxed or not, and return its outputs as a list.

    Args:
        steal_args: Hand the list itself over, for `f` to empty.
        disable_amp: Switch autocast off for the call. A graph traced under it has its casts.
    """
    if not steal_args:
        args = list(args)
    elif not isinstance(args, list):
        raise TypeError(f"steal_args needs a list to empty, not a {type(args).__name__}")
    if not _is_boxed(f):
        message = f"{f!r} is not boxed, so it holds all its arguments; use make_boxed_func once"
        warnings.warn(message, stacklevel=2)
    with basics.autocast_off() if disable_amp else nullcontext():
        return normalize_as_list(f(args) if _is_boxed(f) else f(*args))


def normalize_as_list(x: Any) -> list[Any]:
    """A list as it is, a tuple's items, or else a list of one."""
    if isinstance(x, list):
        return x
    return list(x) if isinstance(x, tuple) else [x]


def get_autocast_states() -> dict[str, _Autocast]:
    """For each device type that has autocast: `enabled`, `dtype` and `cache_enabled`."""
    cache = torch.is_autocast_cache_enabled()
    return {
        name: _Autocast(torch.is_autocast_enabled(name), torch.get_autocast_dtype(name), cache)
        for name in basics.autocast_device_types()
    }


def _is_boxed(f: object) -> bool:
    return getattr(f, "_boxed_call", False) is True


def _takes_only_its_inputs(gm: fx.GraphModule) -> bool:
    optional = (n.args or str(n.target).startswith("*") for n in _graphs.inputs(gm.graph))
    return basics.has_plain_signature(gm) and not any(optional)


def _boxed_graph(gm: fx.GraphModule) -> Boxed:
    """FX's own code drops each value after its last use, so the list is unpacked in the graph."""
    graph = fx.Graph()
    args = graph.placeholder("boxed_args")
    inputs = _graphs.inputs(gm.graph)
    graph.call_function(_expect, (args, len(inputs)))
    copies = {
        node: graph.create_node("call_function", operator.getitem, (args, index), name=node.name)
        for index, node in enumerate(inputs)
        if node.users
    }
    graph.call_method("clear", (args,))
    for node in gm.graph.nodes:
        if node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    # Generated in a module of its own, so that tracebacks show the code; run on `gm`'s attributes.
    forward = type(fx.GraphModule(gm, graph)).forward
    return functools.partial(forward, gm)


def _expect(args: list[Any], count: int) -> None:
    if len(args) != count:
        raise TypeError(f"this graph takes a list of {count} inputs, not of {len(args)}")
