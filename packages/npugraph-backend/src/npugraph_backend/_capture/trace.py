"""Traces a function for `capture`. It runs on fake tensors, so nothing real is touched."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from .._analysis.layouts import is_recordable
from .._analysis.operators import base_name
from .._analysis.piece import operator_of
from .._analysis.source import current_frame, frame_of_error
from .._common.text import error_line
from .._report import CaptureError
from .._torch import tracing
from .._torch.basics import flatten, map_tensors, unflatten
from .guards import Guards

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class Traced:
    """The graph takes the tensors among the arguments, and then `state`."""

    module: fx.GraphModule
    state: list[Tensor]
    guards: Guards
    output_structure: Any


class _FakeInputs(TorchFunctionMode):
    """Hands operators the graph's inputs in place of the real tensors that the function reaches."""

    def __init__(self, real: Sequence[Tensor], fake: Sequence[Tensor]) -> None:
        super().__init__()
        self._fakes = dict(zip(map(id, real), fake, strict=True))
        self._reals = dict(zip(map(id, fake), real, strict=True))
        self.external: list[Tensor] = []

    def fake(self, tensor: Tensor) -> Tensor:
        if tracing.is_fake(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            self.external.append(tensor)
            self._fakes[id(tensor)] = fake = tracing.to_fake(tensor)
            self._reals[id(fake)] = tensor
        return self._fakes[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__set__" and not tracing.is_fake(args[0]):
            raise CaptureError("it assigns to an attribute of a tensor; write to it with copy_")
        tracing.note_frame(current_frame())
        args, kwargs = map_tensors(self.fake, (args, kwargs or {}))
        result = func(*args, **kwargs)
        # So that `self.count += 1` assigns the tensor that was there.
        return self._reals.get(id(result), result)


def trace(function: Callable[..., Any], name: str, leaves: list[Any], structure: Any) -> Traced:
    guards = Guards(function)
    state = list({id(tensor): tensor for tensor in guards.tensors()}.values())
    traced, external = _trace_once(function, name, leaves, structure, guards, state)
    if external:
        traced, external = _trace_once(function, name, leaves, structure, guards, state + external)
    if external:
        raise CaptureError(f"cannot capture {name}: each call gets new tensors from outside torch")
    return traced


def _trace_once(
    function: Callable[..., Any],
    name: str,
    leaves: list[Any],
    structure: Any,
    guards: Guards,
    state: list[Tensor],
) -> tuple[Traced, list[Tensor]]:
    # Detached, so that one tensor given twice is still two inputs.
    examples = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
    output_structure, external, thread = None, [], threading.get_ident()

    def flat(*fakes: Tensor) -> list[Any]:
        nonlocal output_structure, external
        given = iter(fakes)
        args, kwargs = unflatten(
            [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        )
        with _FakeInputs(state, list(given)) as mode:
            result = function(*args, **kwargs)
        outputs, output_structure = flatten(result)
        for output in outputs:
            if not (isinstance(output, (Tensor, *_SYMBOLS)) or is_recordable(output)):
                kind = type(output).__name__
                raise CaptureError(
                    f"it returns a {kind}; return tensors and numbers, in tuples, lists or dicts"
                    + ", such as by passing use_cache=False" * kind.endswith("Cache")
                )
        external = mode.external
        return list(map_tensors(mode.fake, outputs))

    def guard_module(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            guards.add_module(module)

    try:
        with nn.modules.module.register_module_forward_pre_hook(guard_module), torch.no_grad():
            module = tracing.trace_on_fakes(flat, [*examples, *state])
    except Exception as error:
        raise CaptureError(f"cannot capture {name}: {_explain(error)}") from error
    finally:
        assigned = list(guards.undo_assignments())

    used = []
    placeholders = list(module.graph.find_nodes(op="placeholder"))[len(examples) :]
    for node, tensor in zip(placeholders, state, strict=True):
        if node.users:
            used.append(tensor)
        else:
            module.graph.erase_node(node)
    for attribute, old in assigned:
        # A tensor that is assigned before it is read, as in weight_norm, carries nothing over.
        if not isinstance(old, Tensor) or any(old is tensor for tensor in used):
            raise CaptureError(
                f"cannot capture {name}: it assigns to {attribute!r}, which a replay would not. "
                "Update a tensor in place; if this fills a cache, call the function once first."
            )
    _keep_layouts_fixed(module.graph, name)
    return Traced(module, used, guards, output_structure), external


def _explain(error: Exception) -> str:
    if isinstance(error, CaptureError):
        return str(error)
    frame = frame_of_error(error.__traceback__)
    place = f" at {frame.file}:{frame.line}" if frame else ""
    if isinstance(error, tracing.DEPENDS_ON_DATA):
        return (
            f"its control flow depends on a tensor's values{place}. Use torch.where or "
            'torch.cond, or torch.compile(backend="npugraph"), which records around it.'
        )
    return f"tracing failed{place} with {error_line(error)}"


def _keep_layouts_fixed(graph: fx.Graph, name: str) -> None:
    """Turn `t_` and its kind into views. Later nodes use the result already."""
    for node in graph.nodes:
        op = operator_of(node)
        if op is None or torch.Tag.inplace_view not in op.tags:
            continue
        if node.args[0].op == "placeholder":
            raise CaptureError(f"cannot capture {name}: {op} changes the layout of an input")
        packet = getattr(torch.ops.aten, base_name(op).removesuffix("_"), None)
        for overload in packet.overloads() if packet else ():
            if tracing.is_view_form(getattr(packet, overload), op):
                node.target = getattr(packet, overload)
