"""A device graph has fixed addresses. Inputs are copied to them, and outputs from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._analysis.layouts import byte_offset, bytes_of, layout_of, may_overlap_itself, span, view_of
from .._torch.basics import copy_all, storage_id
from .base import Work

_ALIGNMENT = 16


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _like(base: Tensor, offset: int, model: Tensor) -> Tensor:
    return view_of(base, offset, model.dtype, model.shape, model.stride())


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        copy_all(targets, sources)


class Inputs:
    def __init__(self, work: Work, args: list[Any], device: torch.device) -> None:
        free = work.lengths.inputs if work.lengths else frozenset()
        self._count = len(args)
        self._layouts = [(i, layout_of(arg)) for i, arg in enumerate(args) if i not in free]
        self._tensors = [i for i, _ in self._layouts if isinstance(args[i], Tensor)]
        self._written = [i for i in self._tensors if i in work.written]
        self._sharing = self._sharing_of(args)
        self._offsets = [
            (i, args[i].storage_offset()) for i in self._tensors if work.addresses_storage
        ]
        in_place = {i for i in self._tensors if i in work.static and args[i].device == device}
        groups = [[i for i, _ in group] for group in self._sharing if len(group) > 1]
        for group in groups:
            if in_place.intersection(group):
                in_place.update(group)
        self._addresses = [(i, args[i].data_ptr()) for i in sorted(in_place)]
        # Weak: a recording must not keep a dropped model's weights on the device.
        self._storages = {i: StorageWeakRef(args[i].untyped_storage()) for i in in_place}

        # Each copy is an input, the part of it to take, and the buffer that this goes to.
        self._copies: list[tuple[int, Callable[[Tensor], Tensor], Tensor]] = []
        self._buffers: dict[int, Tensor] = {}
        self.nbytes = 0
        for group in groups + [[i] for i in self._tensors]:
            if group[0] not in in_place and group[0] not in self._buffers:
                self._allocate(group, args, device, work.addresses_storage)

    def _allocate(
        self, group: list[int], args: list[Any], device: torch.device, keep_offsets: bool
    ) -> None:
        """Inputs that overlap a written one overlap in the same way in their one buffer."""
        starts = {i: byte_offset(args[i]) for i in group}
        low = min(starts.values())
        if keep_offsets or len(group) > 1:
            low = 0 if keep_offsets else low - low % _ALIGNMENT
        high = max(
            starts[i] + span(args[i].shape, args[i].stride()) * args[i].element_size()
            for i in group
        )
        memory = torch.empty(high - low, dtype=torch.uint8, device=device)
        self.nbytes += high - low
        for i in group:
            self._buffers[i] = _like(memory, starts[i] - low, args[i]).detach()
            part = _flat if may_overlap_itself(args[i]) else _same
            self._copies.append((i, part, part(self._buffers[i])))

    def _sharing_of(self, args: list[Any]) -> list[list[tuple[int, int]]]:
        """For each storage that is written to, the inputs in it and their distances."""
        if not self._written:
            return []
        first = {storage_id(args[i]): byte_offset(args[i]) for i in self._written}
        groups: dict[int, list[tuple[int, int]]] = {storage: [] for storage in first}
        for i in self._tensors:
            if (storage := storage_id(args[i])) in first:
                groups[storage].append((i, byte_offset(args[i]) - first[storage]))
        return list(groups.values())

    def fit(self, args: list[Any]) -> bool:
        return (
            len(args) == self._count
            and all(layout_of(args[i]) == layout for i, layout in self._layouts)
            and all(args[i].data_ptr() == address for i, address in self._addresses)
            and all(args[i].storage_offset() == offset for i, offset in self._offsets)
            and self._sharing_of(args) == self._sharing
            and not self.lost()  # A parameter has moved even if it gets an old address again.
        )

    def lost(self) -> set[int]:
        return {i for i, storage in self._storages.items() if storage.expired()}

    def staged(self, args: list[Any]) -> list[Any]:
        """The arguments to capture with."""
        return [self._buffers.get(i, arg) for i, arg in enumerate(args)]

    def copy_in(self, args: list[Any]) -> None:
        _copy([to for _, _, to in self._copies], [part(args[i]) for i, part, _ in self._copies])

    def write_back(self, args: list[Any]) -> None:
        for i, part, buffer in self._copies:
            if i in self._written:
                part(args[i]).copy_(buffer)
        for i in self._written:
            if i in self._storages and not args[i].is_inference():
                torch.autograd.graph.increment_version(args[i])


class Outputs:
    """Gives each call outputs of its own, which share memory as the function's would."""

    def __init__(self, outputs: Sequence[Any], staged: list[Any], static_outputs: bool) -> None:
        inputs = {storage_id(arg): i for i, arg in enumerate(staged) if isinstance(arg, Tensor)}
        positions = {id(arg): i for i, arg in enumerate(staged)}
        self._static_outputs = static_outputs
        self._constants = [None if isinstance(value, Tensor) else value for value in outputs]
        self._passed_on: list[tuple[int, int]] = []
        self._input_views: list[tuple[int, int, tuple[Any, ...]]] = []
        self._repeated: list[tuple[int, int]] = []
        by_storage: dict[int, list[tuple[int, Tensor]]] = {}
        first: dict[int, int] = {}
        for at, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            if id(output) in positions:
                self._passed_on.append((at, positions[id(output)]))
            elif first.setdefault(id(output), at) != at:
                self._repeated.append((at, first[id(output)]))
            elif (i := inputs.get(storage_id(output))) is not None:
                offset = byte_offset(output) - byte_offset(staged[i])
                view = (offset, output.dtype, output.shape, output.stride())
                self._input_views.append((at, i, view))
            else:
                by_storage.setdefault(storage_id(output), []).append((at, output))
        self._alone: list[tuple[int, Tensor]] = []
        self._shared: list[tuple[Tensor, list[tuple[int, Tensor]]]] = []
        for group in by_storage.values():
            tensor = group[0][1]
            if len(group) == 1 and not tensor.storage_offset() and not may_overlap_itself(tensor):
                self._alone += group
            else:
                self._shared.append((bytes_of(tensor), group))

    def copy_out(self, args: list[Any]) -> list[Any]:
        results: list[Any] = list(self._constants)
        for at, tensor in self._alone:
            results[at] = (
                tensor.detach()
                if self._static_outputs
                else tensor.new_empty_strided(tensor.shape, tensor.stride())
            )
        if not self._static_outputs:
            _copy([results[at] for at, _ in self._alone], [tensor for _, tensor in self._alone])
        for memory, group in self._shared:
            base = memory if self._static_outputs else memory.clone()
            for at, tensor in group:
                results[at] = _like(base, byte_offset(tensor), tensor).detach()
        for at, i in self._passed_on:
            results[at] = args[i]
        for at, i, view in self._input_views:
            results[at] = view_of(args[i], *view).detach()
        for at, earlier in self._repeated:
            results[at] = results[earlier]
        return results
