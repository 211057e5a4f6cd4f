"""Runs a plan in Python, with torch's kernels, where the C++ loop cannot be had."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._analysis.layouts import layout_of
from ..._analysis.operators import base_name
from ..._torch.basics import leaves, normal_tensors, plain_execution
from .plan import Plan, Step
from .tape import Call, View, buffers_in, map_views

Slots = list[Any]
# Torch's functions of these names take the operators' arguments, and parse them faster.
_DIRECT = {"addmm", "mm", "bmm", "add", "mul", "relu", "tanh", "sigmoid", "native_layer_norm"}


def _memory(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _conform(tensor: Tensor, view: View, call: Call) -> Tensor:
    if tensor.shape != view.shape or tensor.dtype != view.dtype:
        raise RuntimeError(
            f"{call.op} gave {tensor.dtype}{list(tensor.shape)}, "
            f"but {view.dtype}{list(view.shape)} was recorded"
        )
    if tensor.stride() == view.strides:
        return tensor
    return tensor.new_empty_strided(view.shape, view.strides).copy_(tensor)


class PythonLoop:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._layouts = [
            (view.shape, view.strides, view.dtype, torch.device("cpu"))
            if (view := item.view)
            else layout_of(item.value)
            for item in plan.inputs
        ]
        self._offsets = [
            (i, item.storage_offset)
            for i, item in enumerate(plan.inputs)
            if item.storage_offset >= 0
        ]
        # The tensors that slots hold as they are, which need no view to be made.
        results = [step.call.results for step in plan.steps if isinstance(step.call, Call)]
        whole = [*(item.view for item in plan.inputs), *leaves(results)]
        self._whole = {view.buffer: view for view in whole if view}
        self._idle = [self._bind()]

    def _getter(self, value: Any) -> Callable[[Slots], Any]:
        if isinstance(value, list):
            getters = [self._getter(item) for item in value]
            return lambda slots: [get(slots) for get in getters]
        if not isinstance(value, View):
            return lambda slots: value
        slot, whole = value.buffer, self._whole.get(value.buffer)
        if value == whole:
            return operator.itemgetter(slot)
        if whole and whole.dtype == value.dtype and not value.offset:
            return lambda slots: slots[slot].as_strided(value.shape, value.strides)
        return lambda slots: value.tensor(slots[slot])

    def _bind(self) -> list[Callable[[Slots], None]]:
        """The steps on a new arena. Each call that is in progress at once has its own."""
        plan, arena = self._plan, len(self._plan.inputs)
        with normal_tensors():
            fixed = {arena: _memory(plan.arena_bytes), arena + 1: plan.constants}
            return [self._bind_step(step, fixed) for step in plan.steps]

    def _bind_step(self, step: Step, fixed: dict[int, Tensor]) -> Callable[[Slots], None]:
        call = step.call
        assert isinstance(call, Call)
        args, kwargs = call.split(
            map_views(lambda v: v.tensor(fixed[v.buffer]) if v.buffer in fixed else v, call.named)
        )
        positional = [(i, self._getter(v)) for i, v in enumerate(args) if buffers_in(v)]
        keywords = [(name, self._getter(v)) for name, v in kwargs.items() if buffers_in(v)]
        fresh = list(zip(step.fresh, step.fresh_bytes, strict=True))
        name = base_name(call.op)
        direct = call.op.namespace == "aten" and name in _DIRECT and "Scalar" not in call.op.name()
        function = getattr(torch, name) if direct else call.op
        adopted = [(i, view) for i, view in enumerate(call.results) if view]

        def run(slots: Slots) -> None:
            for slot, nbytes in fresh:
                slots[slot] = _memory(nbytes)
            given, named = args.copy(), kwargs.copy()
            for i, get in positional:
                given[i] = get(slots)
            for name, get in keywords:
                named[name] = get(slots)
            result = function(*given, **named)
            for i, view in adopted:
                tensor = result if isinstance(result, Tensor) else leaves(result)[i]
                slots[view.buffer] = _conform(tensor, view, call)
            for slot in step.release:
                slots[slot] = None

        return run

    def replay(self, args: list[Any]) -> Sequence[Any] | None:
        plan = self._plan
        slots = [*args, *plan.captured]
        if list(map(layout_of, slots)) != self._layouts or any(
            slots[i].storage_offset() != offset for i, offset in self._offsets
        ):
            return None
        results = [o.value if o.same_as_input < 0 else slots[o.same_as_input] for o in plan.outputs]
        args.clear()
        slots += [None] * (plan.slots - len(slots))
        try:
            steps = self._idle.pop()
        except IndexError:
            steps = self._bind()
        try:
            with plain_execution():
                for step in steps:
                    step(slots)
                for at, output in enumerate(plan.outputs):
                    if output.view:
                        results[at] = output.view.tensor(slots[output.view.buffer]).detach()
                    elif output.same_as_output >= 0:
                        results[at] = results[output.same_as_output]
        finally:
            self._idle.append(steps)
        return results
