"""Decides how each call of a tape is made, and where each buffer lies.

A buffer is in the arena, where its place is reused after its last use; or is allocated by each
replay, if it outlives the call; or is what an operator without an `out=` form returns.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..._analysis.layouts import bytes_of
from ..._analysis.operators import is_random
from ..._torch.basics import out_form
from .fuse import fused
from .kernels import kernels_for
from .tape import Call, Input, Kernel, Output, Tape, View, buffers_in

aten = torch.ops.aten
_ALIGNMENT = 64
# With the pointwise operators: those whose `out=` form is known to do just as the plain one.
_WITH_OUT = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.cat, aten._softmax, aten.gelu}


@dataclass
class Step:
    call: Call | Kernel
    fresh: list[int] = field(default_factory=list)  # Slots to allocate first.
    fresh_bytes: list[int] = field(default_factory=list)
    release: list[int] = field(default_factory=list)  # Slots to let go of afterwards.


@dataclass
class Plan:
    """Its views name slots: inputs, captured tensors, the arena, the constants, and the rest."""

    inputs: list[Input]
    captured: list[Tensor]
    constants: Tensor
    arena_bytes: int
    slots: int
    steps: list[Step]
    outputs: list[Output]
    overlaps: list[int]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _choose(call: Call, tape: Tape, own_kernels: bool) -> list[Call] | list[Kernel]:
    """The calls that write into memory of ours, if there are such, or else `call`."""
    if any(tape.buffers[index].nbytes is None for index in buffers_in(call.results)):
        return [call]
    if own_kernels and (kernels := kernels_for(call, tape)):
        return kernels
    op = call.op
    simple = torch.Tag.pointwise in op.tags or op.overloadpacket in _WITH_OUT
    simple = simple and op.namespace == "aten" and not is_random(op) and not call.written
    if simple and len(call.results) == 1 and call.results[0] and (with_out := out_form(op)):
        return [Call(with_out, {**call.named, "out": call.results[0]}, [])]
    return [call]


def lay_out(lives: dict[int, tuple[int, int, int]]) -> tuple[dict[int, int], int]:
    """Offsets for buffers given as (first step, last step, bytes), in the order of first use."""
    offsets: dict[int, int] = {}
    taken: list[tuple[int, int, int]] = []
    size = 0
    for index, (first, last, nbytes) in lives.items():
        taken = sorted(block for block in taken if block[2] >= first)
        start = 0
        for low, high, _ in taken:
            if start + nbytes <= low:
                break
            start = max(start, high)
        offsets[index] = start
        taken.append((start, start + _aligned(nbytes), last))
        size = max(size, start + _aligned(nbytes))
    return offsets, size


def _overlaps(inputs: list[Input]) -> list[int]:
    """For each written input and each other input in its memory: both, and their distance."""
    if not any(item.written for item in inputs):
        return []
    spans = sorted(
        (item.address, size, i) for i, item in enumerate(inputs) if (size := item.nbytes)
    )
    found = []
    for at, (start, size, i) in enumerate(spans):
        for later, _, j in spans[at + 1 : bisect_left(spans, (start + size,))]:
            found += [(i, j, later - start), (j, i, start - later)]
    return [number for pair in sorted(found) if inputs[pair[0]].written for number in pair]


def make_plan(tape: Tape, own_kernels: bool) -> Plan:
    escaping = tape.escaping()
    written = {index for call in tape.calls for index in call.written}
    calls = [chosen for call in tape.calls for chosen in _choose(call, tape, own_kernels)]
    calls = fused(calls, escaping)
    adopted = {i for call in calls if isinstance(call, Call) for i in buffers_in(call.results)}
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for at, call in enumerate(calls):
        for index in call.buffers:
            first.setdefault(index, at)
            last[index] = at
    returned = set(buffers_in([output.view for output in tape.outputs]))

    inputs = [replace(item, written=i in written) for i, item in enumerate(tape.inputs)]
    places = {i: (i, 0) for i in range(len(inputs))}
    captured = []
    for index, buffer in enumerate(tape.buffers):
        if buffer.kind == "captured" and buffer.tensor is not None:
            places[index] = (len(inputs), 0)
            view, offset = View.of(buffer.tensor, len(inputs)), int(buffer.tensor.storage_offset())
            inputs.append(Input(view, None, offset, index in written, buffer.tensor.data_ptr()))
            captured.append(buffer.tensor)

    arena, slots = len(inputs), len(inputs) + 2
    lives, constants, constant_bytes, fresh = {}, [], 0, []
    for index in first:
        buffer = tape.buffers[index]
        if buffer.kind == "constant" and buffer.tensor is not None:
            places[index] = (arena + 1, constant_bytes)
            constants.append((constant_bytes, bytes_of(buffer.tensor)))
            constant_bytes += _aligned(len(constants[-1][1]))
        elif buffer.kind == "made" and (index in adopted or index in escaping):
            places[index], slots = (slots, 0), slots + 1
            fresh += [] if index in adopted else [index]
        elif buffer.kind == "made":
            lives[index] = (first[index], last[index], buffer.nbytes or 0)
    offsets, arena_bytes = lay_out(lives)
    places.update({index: (arena, offset) for index, offset in offsets.items()})
    packed = torch.empty(constant_bytes, dtype=torch.uint8, device="cpu")
    for start, data in constants:
        packed[start : start + len(data)] = data

    def move(view: View) -> View:
        slot, start = places[view.buffer]
        return View(slot, start + view.offset, view.dtype, view.shape, view.strides)

    steps = [Step(call.moved(move)) for call in calls]
    for index in fresh:
        steps[first[index]].fresh.append(places[index][0])
        steps[first[index]].fresh_bytes.append(tape.buffers[index].nbytes or 0)
    for index, at in last.items():
        if index not in returned and places[index][0] not in (arena, arena + 1):
            steps[at].release.append(places[index][0])
    outputs = [replace(output, view=output.view and move(output.view)) for output in tape.outputs]
    return Plan(inputs, captured, packed, arena_bytes, slots, steps, outputs, _overlaps(inputs))
