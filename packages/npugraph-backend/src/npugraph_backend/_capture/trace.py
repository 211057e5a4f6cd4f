"""Traces a function for `capture`. It runs on fake tensors, so nothing real is touched."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .._analysis.checks import CHECKED
from .._analysis.layouts import is_recordable, layout_of
from .._analysis.operators import base_name
from .._analysis.piece import operator_of
from .._analysis.source import current_frame, frame_of_error
from .._common.text import error_line
from .._report import CaptureError
from .._torch import tracing
from .._torch.basics import flatten, kernel_settings, map_tensors, unflatten
from .guards import Attribute, Computed, Entry, Guard, Guards, Names, similar
from .reads import Reads

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class Traced:
    """The graph takes the tensors among the arguments, and then `state`.

    It returns the function's outputs, and then a tensor for each of `assignments`.
    """

    reads: Reads
    module: fx.GraphModule = field(init=False)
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


class _FakeInputs(TorchFunctionMode):
    """Hands operators the graph's inputs in place of the real tensors that the function reaches."""

    def __init__(self, real: Sequence[Tensor], fake: Sequence[Tensor], reads: Reads) -> None:
        super().__init__()
        self._reads, self._settings = reads, kernel_settings()
        self._fakes = dict(zip(map(id, real), fake, strict=True))
        self._reals = dict(zip(map(id, fake), real, strict=True))
        self.external: list[Tensor] = []
        self.used: dict[int, Tensor] = {}
        self.asked_for_grad: dict[int, Tensor] = {}

    def fake(self, tensor: Tensor) -> Tensor:
        if tracing.is_fake(tensor):
            return tensor
        self.used[id(tensor)] = tensor
        if id(tensor) not in self._fakes:
            self.external.append(tensor)
            self._fakes[id(tensor)] = fake = tracing.to_fake(tensor)
            self._reals[id(fake)] = tensor
        return self._fakes[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__set__" and not tracing.is_fake(args[0]):
            raise CaptureError("it assigns to an attribute of a tensor; write to it with copy_")
        with self._reads.paused():
            if kernel_settings() != self._settings:
                raise CaptureError(
                    "it changes torch's matmul precision or determinism, which a replay would not. "
                    "Set them around the call."
                )
            if func == Tensor.requires_grad.__get__ and not tracing.is_fake(args[0]):  # type: ignore[attr-defined]
                self.asked_for_grad[id(args[0])] = args[0]
            tracing.note_frame(current_frame())
            args, kwargs = map_tensors(self.fake, (args, kwargs or {}))
            result = CHECKED.get(func, func)(*args, **kwargs)
        # So that `self.count += 1` assigns the tensor that was there.
        return self._reals.get(id(result), result)


def trace(function: Callable[..., Any], name: str, leaves: list[Any], structure: Any) -> Traced:
    try:
        traced = _trace_until_settled(partial(_trace_once, function, leaves, structure))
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
    function: Callable[..., Any], leaves: list[Any], structure: Any, external: list[Tensor]
) -> Traced:
    """Only the result's `writes` remain of what the function did."""
    traced = Traced(reads := Reads(function))
    known = {id(t): t for t in (*reads.state.tensors, *external) if is_recordable(t)}
    state = list(known.values())
    # Detached, so that one tensor given twice is still two inputs.
    examples = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
    modes: list[_FakeInputs] = []

    def flat(*fakes: Tensor) -> list[Any]:
        given = iter(fakes)
        before = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = unflatten(before, structure)
        try:
            with _FakeInputs(state, list(given), reads) as mode, reads.following():
                result = function(*args, **kwargs)
        finally:
            for guard in reads.state.guards:
                if not guard.holds():
                    (traced.assignments if _is_new_tensor(guard) else traced.writes).append(guard)
        outputs, traced.output_structure = flatten(result)
        _check_outputs(outputs)
        after, layout = flatten((args, kwargs))
        if layout != structure or not all(map(operator.is_, after, before)):
            raise CaptureError(
                "it changes a list or dict among its arguments, which a replay would not. Return "
                "the new values, or update the tensors in place."
            )
        traced.external, modes[:] = mode.external, [mode]
        return [*map_tensors(mode.fake, outputs), *(guard.read() for guard in traced.assignments)]

    try:
        with torch.no_grad():
            traced.module = tracing.trace_on_fakes(flat, [*examples, *state])
        traced.state = _drop_unused(traced.module, len(examples), state)
        # A recording checks the layouts of its own inputs.
        others = modes[0].used.keys() - map(id, traced.state)
        facts = [partial(layout_of, modes[0].used[key]) for key in others]
        facts += [partial(getattr, t, "requires_grad") for t in modes[0].asked_for_grad.values()]
        traced.inspected = [Computed(fact, None, "") for fact in facts]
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


def _check_outputs(outputs: list[Any]) -> None:
    for output in outputs:
        if not (isinstance(output, (Tensor, *_SYMBOLS)) or is_recordable(output)):
            kind = type(output).__name__
            raise CaptureError(
                f"it returns a {kind}; return tensors and numbers, in tuples, lists or dicts"
                + ", such as by passing use_cache=False" * kind.endswith("Cache")
            )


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
