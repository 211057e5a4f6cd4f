"""Writes a tape while the function really runs, so that every stride on it is the true one."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._analysis.layouts import byte_offset, is_recordable
from ..._analysis.operators import base_name, written_arguments
from ..._analysis.recordable import skip_for, tensors_in
from ..._torch.basics import Operator, has_kernel, is_plain, leaves, map_tensors, storage_id
from ..base import Work
from ..observer import Observer
from .tape import Buffer, Call, Input, Output, Tape, View

aten = torch.ops.aten
_OUTSIDE = skip_for(
    "incompatible",
    "the function computes outside torch's operators, which a CPU tape cannot repeat",
    "Call it directly",
)


class Recorder(Observer):
    def __init__(self, work: Work) -> None:
        super().__init__(work, on_host=True)
        self.tape = Tape()
        self._views = WeakIdKeyDictionary()
        self._captured: dict[int, weakref.ref[Tensor]] = {}

    def record(self, args: list[Any], pauses: bool) -> Generator[None, None, Sequence[Any]]:
        """With `pauses`, it yields after each node, and watches nothing until it is resumed."""
        tape = self.tape
        offsets = [arg.storage_offset() if isinstance(arg, Tensor) else -1 for arg in args]
        originals, positions = self._take_inputs(args)
        outputs = (yield from self._run_in_steps(args)) if pauses else self.run(args)

        first: dict[int, int] = {}
        in_buffer: dict[int, int] = {}
        for at, output in enumerate(outputs):
            if not is_recordable(output):
                self.refuse(skip_for("incompatible", "an output is neither tensor nor number"))
            elif not isinstance(output, Tensor):
                tape.outputs.append(Output(value=output))
            elif output in positions:
                tape.outputs.append(Output(same_as_input=positions[output]))
            elif first.setdefault(id(output), at) != at:
                tape.outputs.append(Output(same_as_output=first[id(output)]))
            else:
                view = self._view(output)
                earlier = in_buffer.setdefault(view.buffer, at)
                tape.outputs.append(Output(view, alias_of=earlier if earlier < at else -1))
        if self.addresses_storage:
            for item, offset in zip(tape.inputs, offsets, strict=True):
                item.storage_offset = int(offset)
        self._keep_captured()
        return [originals.get(o, o) if isinstance(o, Tensor) else o for o in outputs]

    def _run_in_steps(self, args: list[Any]) -> Generator[None, None, Sequence[Any]]:
        assert self.work.piece is not None
        steps = self.work.piece.steps(args)
        try:
            while True:
                with self:
                    next(steps)
                yield
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]

    def _take_inputs(self, args: list[Any]) -> tuple[WeakIdKeyDictionary, WeakIdKeyDictionary]:
        originals, positions = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for i, arg in enumerate(args):
            self.tape.add(Buffer("input"))
            if not isinstance(arg, Tensor):
                self.tape.inputs.append(Input(None, arg))
                continue
            # A tensor that also comes by another way may not do so in the next call.
            if arg in positions or self.work.piece is None:
                args[i] = arg.detach()
                originals[args[i]] = arg
            positions[args[i]] = i
            self._views[args[i]] = view = View.of(arg, i)
            self.tape.inputs.append(Input(view, address=arg.data_ptr()))
        return originals, positions

    def _keep_captured(self) -> None:
        """A tensor of unknown origin is the function's own state only if it outlives the call."""
        returned = {output.view.buffer for output in self.tape.outputs if output.view}
        opaque = self.work.piece is None
        for index, reference in self._captured.items():
            self.tape.buffers[index].tensor = reference()
            if reference() is None or (opaque and index in returned):
                self.refuse(_OUTSIDE)
        if opaque and (not self.tape.calls or self.work.written - self._written()):
            self.refuse(_OUTSIDE)

    def _written(self) -> set[int]:
        return {index for call in self.tape.calls for index in call.written}

    def _view(self, tensor: Tensor) -> View:
        if tensor not in self._views:
            index = self.tape.add(Buffer("captured"))
            self._captured[index] = weakref.ref(tensor)
            self._views[tensor] = View.of(tensor, index)
        return self._views[tensor]  # type: ignore[no-any-return]

    def call(self, op: Operator, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default or op is aten.lift_fresh_copy.default:
            return self._lift(op, args[0])
        if has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, "CPU"):
            # Under inference_mode these arrive whole.
            with self:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        inputs = tensors_in(named)
        if not self._are_plain(op, inputs):
            return op(*args, **kwargs)
        call = Call(op, map_tensors(self._view, named), [])
        starts = {id(t): byte_offset(t) - self._views[t].offset for t in inputs}
        result = op(*args, **kwargs)
        if not self._are_plain(op, tensors_in(result)):
            return result

        reshaped = torch.Tag.inplace_view in op.tags
        written = [] if reshaped else written_arguments(op, named)
        if any(self._views[t].shape != t.shape for t in written) or (
            reshaped and self.tape.buffers[self._views[args[0]].buffer].kind != "made"
        ):
            self.refuse(skip_for("incompatible", f"{op} changes the layout of its argument"))
        bases = {storage_id(tensor): tensor for tensor in reversed(inputs)}
        for leaf in leaves(result):
            call.results.append(None)
            if not isinstance(leaf, Tensor):
                if leaf is not None and inputs and op.namespace != "aten":
                    self.refuse(skip_for("host_sync", f"{op} returns a value on the host"))
                continue
            base = leaf if id(leaf) in starts else bases.get(storage_id(leaf))
            if base is None:
                call.results[-1] = self._made(leaf)
                starts[id(leaf)], bases[storage_id(leaf)] = byte_offset(leaf), leaf
            else:
                offset = byte_offset(leaf) - starts[id(base)]
                self._views[leaf] = view = View.of(leaf, self._views[base].buffer, offset)
                if leaf.itemsize > base.itemsize and view.buffer < len(self.tape.inputs):
                    self._require_alignment(view)
        acts = not tensors_in(result) and not base_name(op).startswith(("sym_", "_assert_tensor"))
        if written or any(call.results) or acts:
            self.tape.calls.append(call)
        return result

    def _require_alignment(self, view: View) -> None:
        item, size = self.tape.inputs[view.buffer], view.dtype.itemsize
        if size > item.alignment:
            item.alignment, item.remainder = size, -view.offset % size

    def _are_plain(self, op: Operator, tensors: list[Tensor]) -> bool:
        plain = all(is_plain(tensor) and tensor.is_cpu for tensor in tensors)
        if not plain:
            self.refuse(
                skip_for("incompatible", f"{op} uses a tensor that is not plain, on the CPU")
            )
        return plain

    def _made(self, tensor: Tensor) -> View:
        nbytes = None if tensor.storage_offset() else tensor.untyped_storage().nbytes()
        self._views[tensor] = view = View.of(tensor, self.tape.add(Buffer("made", nbytes)))
        return view

    def _lift(self, op: Operator, literal: Tensor) -> Any:
        """Each replay gets its own copy of what `torch.tensor(...)` made, and may change it."""
        source = self._views.get(literal) or self.tape.constant(literal.clone())
        result = op(literal)
        named = {"self": source, "memory_format": None}
        self.tape.calls.append(Call(aten.clone.default, named, [self._made(result)]))
        return result
