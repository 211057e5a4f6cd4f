"""Traces a function for `capture`. It runs on fake tensors, so nothing real is touched."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .._analysis.layouts import is_recordable
from .._analysis.operators import base_name
from .._analysis.piece import operator_of
from .._analysis.source import frame_of_error
from .._common.text import error_line
from .._report import CaptureError
from .._torch import tracing
from .._torch.basics import flatten, map_tensors
from .arguments import Arguments, Structure, put_together, take_apart
from .fakes import FakeInputs
from .guards import Attribute, Computed, Entry, Guard, Guards, Names, similar
from .reads import Reads

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_A_CACHE = 0  # What the graph returns in its place.


@dataclass
class Traced:
    """The graph takes the arguments' leaves at `positions`, and then `state`.

    It returns the function's outputs, a tensor for each of `assignments`, the contents of
    `new_caches`, and what `mode` adds.
    """

    reads: Reads
    module: fx.GraphModule = field(init=False)
    mode: FakeInputs = field(init=False)
    positions: list[int] = field(default_factory=list)
    takes_only_tensors: bool = False  # And those by position.
    takes_sizes: Callable[[list[Any]], bool] | None = None  # Of a trace for any size.
    new_caches: Structure | None = None
    returned_caches: list[tuple[int, int]] = field(default_factory=list)  # Which output is which.
    state: list[Tensor] = field(default_factory=list)
    output_structure: Any = None
    assignments: list[Guard] = field(default_factory=list)
    writes: list[Guard] = field(default_factory=list)  # All its other changes to Python state.
    external: list[Tensor] = field(default_factory=list)  # Tensors that it used besides `state`.
    inspected: list[Guard] = field(default_factory=list)  # On what tensors are like.
    dropped_write: str = ""  # The name of scratch state that replays leave as it is.

    def guards(self) -> Guards:
        kept = [guard for guard in self.reads.state.guards if guard not in self.assignments]
        kinds = [Computed(partial(_kind_at, guard), None, "") for guard in self.assignments]
        return Guards([*kept, *kinds, *self.inspected])


def _kind_at(guard: Guard) -> object:
    value = guard.read()
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else None


def trace(
    function: Callable[..., Any],
    name: str,
    given: Arguments,
    new_mode: Callable[..., FakeInputs],
    dynamic: bool,
) -> Traced:
    try:
        traced = _trace_until_settled(partial(_trace_once, function, given, new_mode, dynamic))
        _keep_layouts_fixed(traced.module.graph)
    except Exception as error:
        raise CaptureError(f"cannot capture {name}: {_explain(error)}") from error
    return traced


def _trace_until_settled(trace_with: Callable[[list[Tensor]], Traced]) -> Traced:
    """A first call may fill caches, if a second one computes the same and changes nothing."""
    external: list[Tensor] = []
    first = trace_with(external)
    if first.external:
        _undo(first.writes)
        first = trace_with(external := first.external)
    if first.external:
        _undo(first.writes)
        raise CaptureError("each call gets new tensors from outside torch")
    if not first.writes and not first.reads.from_outside:
        return first

    names = {guard: guard.changed_name() for guard in first.writes}
    try:
        second = trace_with(external)
    except Exception:
        second = first  # It has met one of the first call's fake tensors.
    names = {guard: guard.changed_name() for guard in second.writes} or names
    repeats = second is not first and not second.external and not second.reads.from_outside
    repeats = repeats and _computes_the_same(first, second)
    is_settled, is_scratch = (
        repeats and all(similar(guard.value, guard.read(), tensors=t) for guard in second.writes)
        for t in (False, True)
    )
    if is_settled and not any(map(tracing.is_fake, second.reads.state.tensors)):
        return second
    _undo([*first.writes, *second.writes])
    if is_scratch and second.writes:  # Each call overwrites it, and no result depends on it.
        first.dropped_write = next(iter(names.values()))
        return first
    if second.reads.from_outside:
        source, frame = second.reads.from_outside
        raise CaptureError(
            f"it reads {source} at {frame.file}:{frame.line}, which a replay would not. "
            "Pass the value as a tensor."
        )
    if {"last_epoch", "_step_count", "_last_lr", "lr"}.intersection(names.values()):
        raise CaptureError("it changes a learning rate. Call the scheduler between the steps.")
    raise _write_error(*next(iter(names.items())))


def _computes_the_same(first: Traced, second: Traced) -> bool:
    constants = zip(first.module.buffers(), second.module.buffers(), strict=True)
    return (
        first.module.code == second.module.code
        and list(map(id, first.state)) == list(map(id, second.state))
        and all(repr(a.tolist()) == repr(b.tolist()) for a, b in constants)
    )


def _undo(writes: list[Guard]) -> None:
    for guard in reversed(writes):
        guard.write(guard.value)


def _write_error(guard: Guard, name: str) -> CaptureError:
    verb = "assigns to" if isinstance(guard, Entry | Attribute | Names) else "changes"
    return CaptureError(
        f"it {verb} {name!r}, which a replay would not. Update a tensor in place, and draw random "
        "numbers with torch; if this fills a cache, call the function once first."
    )


def _trace_once(
    function: Callable[..., Any],
    given: Arguments,
    new_mode: Callable[..., FakeInputs],
    dynamic: bool,
    external: list[Tensor],
) -> Traced:
    """Only the result's `writes` remain of what the function did."""
    traced = Traced(reads := Reads(function))
    reads.state.reach(given.structure.caches, "a cache")
    known = {id(t): t for t in (*reads.state.tensors, *external) if is_recordable(t)}
    state = list(known.values())
    traced.positions = positions = [
        i
        for i, leaf in enumerate(given.leaves)
        if isinstance(leaf, Tensor) or (dynamic and i >= given.own)
    ]
    only_tensors = take_apart(tuple(given.leaves[i] for i in positions), {})
    traced.takes_only_tensors = only_tensors.structure == given.structure
    # Detached, so that one tensor given twice is still two inputs.
    examples = tracing.detached([given.leaves[i] for i in positions])

    def flat(*fakes: Any) -> list[Any]:
        leaves = dict(enumerate(given.leaves)) | dict(zip(positions, fakes, strict=False))
        args, kwargs = put_together(list(leaves.values()), given.structure)
        before = take_apart(args, kwargs)
        traced.mode = mode = new_mode(state, fakes[len(positions) :], reads)
        try:
            with mode.around_the_call(), mode, reads.following():
                result = function(*args, **kwargs)
        finally:
            for guard in reads.state.guards:
                if not guard.holds():
                    (traced.assignments if _is_new_tensor(guard) else traced.writes).append(guard)
        outputs = _outputs_of(result, before, traced)
        outputs += [guard.read() for guard in traced.assignments]
        outputs += _new_contents(before, take_apart(args, kwargs), traced)
        return [*map_tensors(mode.fake, outputs), *mode.more_outputs()]

    try:
        if dynamic:
            traced.module, traced.takes_sizes = tracing.trace_for_any_size(flat, examples, state)
        else:
            traced.module = tracing.trace_on_fakes(flat, [*examples, *state])
        _drop_profiler_marks(traced.module.graph)
        traced.state = _drop_unused(traced.module, len(examples), state)
        traced.external, traced.inspected = traced.mode.external, traced.mode.guards(traced.state)
        for guard in traced.assignments:
            # A tensor that is assigned before it is read carries nothing over to the next call.
            if any(guard.value is tensor for tensor in traced.state):
                raise _write_error(guard, guard.label)
    except BaseException:
        _undo(traced.writes)
        raise
    finally:
        _undo(traced.assignments)
    return traced


def _is_new_tensor(guard: Guard) -> bool:
    """Whether a result has replaced a tensor of its shape and dtype, which a replay can do too."""
    old, new = guard.value, guard.read()
    return (
        isinstance(old, Tensor)
        and isinstance(new, Tensor)
        and (tracing.is_fake(old), tracing.is_fake(new)) == (False, True)
        and (old.shape, old.dtype) == (new.shape, new.dtype)
    )


def _new_contents(before: Arguments, after: Arguments, traced: Traced) -> list[Any]:
    """Those of the caches among the arguments, if the call has changed more than their values."""
    own = before.own
    old, new = (one.leaves[:own] + one.caches for one in (before, after))
    same_containers = before.structure.containers == after.structure.containers
    if not same_containers or len(old) != len(new) or not all(map(operator.is_, old, new)):
        raise CaptureError(
            "it changes a list or dict among its arguments, which a replay would not. Return "
            "the new values, or update the tensors in place."
        )
    if before.structure == after.structure and all(map(operator.is_, before.leaves, after.leaves)):
        return []
    traced.new_caches = after.structure
    return after.leaves[own:]


def _drop_profiler_marks(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if (op := operator_of(node)) and op.namespace == "profiler":
            graph.erase_node(node)


def _outputs_of(result: Any, given: Arguments, traced: Traced) -> list[Any]:
    caches = {id(cache): i for i, cache in enumerate(given.caches)}
    outputs, traced.output_structure = flatten(result, lambda value: id(value) in caches)
    for at, output in enumerate(outputs):
        if id(output) in caches:
            traced.returned_caches.append((at, caches[id(output)]))
            outputs[at] = _A_CACHE
        elif not (isinstance(output, (Tensor, *_SYMBOLS)) or is_recordable(output)):
            kind = type(output).__name__
            raise CaptureError(
                f"it returns a {kind}; return tensors and numbers, in tuples, lists or dicts"
                + ", such as by passing use_cache=False" * kind.endswith("Cache")
            )
    return outputs


def _drop_unused(module: fx.GraphModule, given: int, state: list[Tensor]) -> list[Tensor]:
    used = []
    placeholders = list(module.graph.find_nodes(op="placeholder"))[given:]
    for node, tensor in zip(placeholders, state, strict=True):
        if node.users:
            used.append(tensor)
        else:
            module.graph.erase_node(node)
    module.recompile()
    return used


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


def _keep_layouts_fixed(graph: fx.Graph) -> None:
    """Turn `t_` and its kind into views. Later nodes use the result already."""
    for node in graph.nodes:
        op = operator_of(node)
        if op is None or torch.Tag.inplace_view not in op.tags:
            continue
        if node.args[0].op == "placeholder":
            raise CaptureError(f"{op} changes the layout of an input")
        packet = getattr(torch.ops.aten, base_name(op).removesuffix("_"), None)
        for overload in packet.overloads() if packet else ():
            if tracing.is_view_form(getattr(packet, overload), op):
                node.target = getattr(packet, overload)
