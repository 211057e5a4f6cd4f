"""One graph with fixed sizes for each shape that a symbolic graph is called with."""

from __future__ import annotations

import operator
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from .. import _graphs
from .._torch import autograd
from ..calling import Boxed
from .values import SYMBOLIC, is_bookkeeping, is_symbolic, value_of

_MANY_SHAPES = 64


def for_each_shape(gm: fx.GraphModule, compile: Callable[[fx.GraphModule], Boxed]) -> Boxed:
    values = [value_of(node) for node in _graphs.inputs(gm.graph)]
    numbers = [index for index, value in enumerate(values) if isinstance(value, SYMBOLIC)]
    # Most often each symbolic size is an input of its own, and the tensors need no check.
    given = {str(values[index]) for index in numbers}
    tensors = [
        i for i, value in enumerate(values) if torch.is_tensor(value) and _symbols(value) - given
    ]
    if not numbers and not tensors:
        return compile(gm)
    template = _graphs.copied(gm)
    compiled: dict[Hashable, Boxed] = {}
    lock = threading.Lock()

    def sizes_and_layouts(args: list[Any]) -> Hashable:
        layouts = [(args[index].shape, args[index].stride()) for index in tensors]
        return (*[args[index] for index in numbers], *layouts)

    key_of = sizes_and_layouts if tensors else operator.itemgetter(*numbers)

    def add(args: list[Any]) -> Boxed:
        with lock:
            if (key := key_of(args)) not in compiled:
                compiled[key] = compile(_fixed(template, args))
                if len(compiled) == _MANY_SHAPES:
                    message = f"one graph has been compiled for {_MANY_SHAPES} shapes"
                    warnings.warn(f"{message}; pad the inputs to fewer", stacklevel=1)
            return compiled[key]

    def run(args: list[Any]) -> Any:
        return (compiled.get(key_of(args)) or add(args))(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _symbols(tensor: torch.Tensor) -> set[str]:
    sizes = (*tensor.shape, *tensor.stride()) if is_symbolic(tensor) else ()
    exprs = (size.node.expr for size in sizes if isinstance(size, torch.SymInt))
    return {str(symbol) for expr in exprs for symbol in expr.free_symbols}


def _fixed(template: fx.GraphModule, args: list[Any]) -> fx.GraphModule:
    """A copy in which each size is a constant. It still takes the inputs that gave them."""
    gm = _graphs.copied(template)
    interpreter = fx.Interpreter(gm, garbage_collect_values=False)
    with torch.inference_mode(False), torch.no_grad(), autograd.static_fake_mode() as mode:
        interpreter.run(*[_like(arg) for arg in args], enable_io_processing=False)
        values = {
            node: mode.from_tensor(value)
            if node.op == "get_attr" and torch.is_tensor(value)
            else value
            for node, value in interpreter.env.items()
        }
    for node, value in values.items():
        if node.op == "output" or "val" not in node.meta:
            continue
        if isinstance(node.meta["val"], SYMBOLIC) and not isinstance(value, SYMBOLIC):
            for user in list(node.users):
                user.args, user.kwargs = _substituted((user.args, user.kwargs), node, value)
        node.meta["val"] = value
        for stale in ("tensor_meta", "unbacked_bindings"):
            node.meta.pop(stale, None)
    for node in reversed(gm.graph.nodes):
        is_settled = not any(is_symbolic(value_of(n)) for n in (node, *node.all_input_nodes))
        if not node.users and is_bookkeeping(node) and is_settled:
            gm.graph.erase_node(node)
    gm.recompile()
    return gm


def _substituted(arguments: Any, node: fx.Node, value: Any) -> Any:
    return fx.node.map_arg(arguments, lambda other: value if other is node else other)


def _like(arg: Any) -> Any:
    if not isinstance(arg, torch.Tensor):
        return arg
    return torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device=arg.device)
