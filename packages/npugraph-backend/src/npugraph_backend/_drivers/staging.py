"""A device graph has fixed addresses. Inputs are copied to them, and outputs from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from .._analysis.layouts import byte_offset, bytes_of, layout_of, may_overlap_itself, span, view_of
from .._torch.basics import copy_all, storage_id
from .._torch.memory import uninitialized, users_of
from .base import Work

_ALIGNMENT = 16
# On the storage of an activation that lies in a pool: the graph, which keeps the pool alive.
_GRAPH = "npugraph_graph"
# Gives a tensor at the same address that does not own its memory, or else the tensor itself.
Disown = Callable[[Tensor], Tensor]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _part_to_copy(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    return _flat if may_overlap_itself(tensor) else _same


def _like(base: Tensor, offset: int, model: Tensor) -> Tensor:
    return view_of(base, offset, model.dtype, model.shape, model.stride())


def _lies_in_a_pool(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _GRAPH)


class _Batches:
    """Copies between buffers and the tensors in a list, in as few launches as the device allows.

    One launch takes only dense tensors of one dtype.
    """

    def __init__(self, buffers: Iterable[tuple[int, Tensor]]) -> None:
        kinds: dict[Hashable, list[tuple[int, Callable[[Tensor], Tensor], Tensor]]] = {}
        for i, buffer in buffers:
            part = _part_to_copy(buffer)
            dense = part is _flat or buffer.numel() == span(buffer.shape, buffer.stride())
            kinds.setdefault((buffer.dtype, buffer.device, dense), []).append(
                (i, part, part(buffer))
            )
        self._batches = [(batch, [buffer for *_, buffer in batch]) for batch in kinds.values()]

    def fill(self, tensors: Sequence[Any]) -> None:
        for batch, buffers in self._batches:
            copy_all(buffers, [part(tensors[i]) for i, part, _ in batch])

    def empty_into(self, tensors: Sequence[Any]) -> None:
        for batch, buffers in self._batches:
            copy_all([part(tensors[i]) for i, part, _ in batch], buffers)


class Inputs:
    def __init__(self, work: Work, args: list[Any], device: torch.device, backward: bool) -> None:
        free = work.lengths.inputs if work.lengths else frozenset()
        self._count, self._device, self._keep_offsets = len(args), device, work.addresses_storage
        self._layouts = [(i, layout_of(arg)) for i, arg in enumerate(args) if i not in free]
        self.tensors = [
            i for i, _ in self._layouts if isinstance(args[i], Tensor) and i not in work.unstaged
        ]
        self._written = [i for i in self.tensors if i in work.written]
        self._sharing = self._sharing_of(args)
        self._offsets = [(i, args[i].storage_offset()) for i in self.tensors if self._keep_offsets]
        in_place = {
            i
            for i in self.tensors
            if args[i].device == device
            and (i in work.static or i in work.caches or (backward and _lies_in_a_pool(args[i])))
        }
        groups = [[i for i, _ in group] for group in self._sharing if len(group) > 1]
        for group in groups:
            if in_place.intersection(group):
                in_place.update(group)
        self._addresses = [(i, args[i].data_ptr()) for i in sorted(in_place)]
        # Weak: a recording must not keep a dropped model's weights on the device.
        self._storages = {i: StorageWeakRef(args[i].untyped_storage()) for i in in_place}
        alone = set(self.tensors).difference(in_place, *groups)
        self._groups = [g for g in groups if g[0] not in in_place] + [[i] for i in sorted(alone)]
        # If one of these comes in a pool, another recording can do without the copy.
        self._may_come_in_a_pool = sorted(alone) if backward else []

    def stage(self, args: list[Any]) -> list[Any]:
        """The arguments to capture with. Called in the capture, so that they lie in its pool."""
        staged = list(args)
        for group in self._groups:
            # Inputs that overlap a written one overlap in the same way in their one buffer.
            starts = {i: byte_offset(args[i]) for i in group}
            low = min(starts.values())
            if self._keep_offsets or len(group) > 1:
                low = 0 if self._keep_offsets else low - low % _ALIGNMENT
            high = max(
                starts[i] + span(args[i].shape, args[i].stride()) * args[i].element_size()
                for i in group
            )
            memory = uninitialized(high - low, self._device)
            for i in group:
                staged[i] = _like(memory, starts[i] - low, args[i]).detach()
        return staged

    def keep(self, staged: list[Any], disown: Disown) -> None:
        buffers = [(i, disown(staged[i])) for group in self._groups for i in group]
        self._copied_in = _Batches(buffers)
        self._copied_back = _Batches((i, buffer) for i, buffer in buffers if i in self._written)

    def _sharing_of(self, args: list[Any]) -> list[list[tuple[int, int]]]:
        """For each storage that is written to, the inputs in it and their distances."""
        if not self._written:
            return []
        first = {storage_id(args[i]): byte_offset(args[i]) for i in self._written}
        groups: dict[int, list[tuple[int, int]]] = {storage: [] for storage in first}
        for i in self.tensors:
            if (storage := storage_id(args[i])) in first:
                groups[storage].append((i, byte_offset(args[i]) - first[storage]))
        return list(groups.values())

    def fit(self, args: list[Any]) -> bool:
        return (
            len(args) == self._count
            and all(layout_of(args[i]) == layout for i, layout in self._layouts)
            and all(args[i].data_ptr() == address for i, address in self._addresses)
            and all(args[i].storage_offset() == offset for i, offset in self._offsets)
            and not any(_lies_in_a_pool(args[i]) for i in self._may_come_in_a_pool)
            and self._sharing_of(args) == self._sharing
            and not self.lost()  # A parameter has moved even if it gets an old address again.
        )

    def lost(self) -> set[int]:
        return {i for i, storage in self._storages.items() if storage.expired()}

    def copy_in(self, args: list[Any]) -> None:
        self._copied_in.fill(args)

    def write_back(self, args: list[Any]) -> None:
        self._copied_back.empty_into(args)
        for i in self._written:
            if not args[i].is_inference():
                torch.autograd.graph.increment_version(args[i])


class Activations:
    """The outputs that only the backward reads. They stay in the pool; autograd gets aliases."""

    def __init__(self, tensors: list[tuple[int, Tensor]], graph: Any) -> None:
        self.tensors = tensors
        storages = {storage_id(tensor): tensor.untyped_storage() for _, tensor in tensors}
        self._unused: list[tuple[UntypedStorage, int]] = []
        for storage in storages.values():
            setattr(storage, _GRAPH, graph)
            self._unused.append((storage, users_of(storage)))

    def in_use(self) -> bool:
        return any(users_of(storage) > count for storage, count in self._unused)

    def put_into(self, results: list[Any]) -> None:
        for at, tensor in self.tensors:
            results[at] = tensor.detach()

    def take_over(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """Move the warm-up's values here, so that the first backward is recorded in place too."""
        if any(layout_of(outputs[at]) != layout_of(tensor) for at, tensor in self.tensors):
            return outputs
        results = list(outputs)
        _Batches(self.tensors).fill(results)
        self.put_into(results)
        return results


class Outputs:
    """Gives each call outputs of its own, which share memory as the function's would."""

    def __init__(self, work: Work, outputs: Sequence[Any], inputs: dict[int, Tensor]) -> None:
        storages = {storage_id(tensor): i for i, tensor in inputs.items()}
        positions = {id(tensor): i for i, tensor in inputs.items()}
        self._constants = [None if isinstance(value, Tensor) else value for value in outputs]
        self._passed_on = work.piece.passed_on() if work.piece else {}
        self._input_views: list[tuple[int, int, tuple[Any, ...]]] = []
        self._repeated: list[tuple[int, int]] = []
        by_storage: dict[int, list[tuple[int, Tensor]]] = {}
        first: dict[int, int] = {}
        for at, output in enumerate(outputs):
            if not isinstance(output, Tensor) or at in self._passed_on:
                continue
            if id(output) in positions:
                self._passed_on[at] = positions[id(output)]
            elif first.setdefault(id(output), at) != at:
                self._repeated.append((at, first[id(output)]))
            elif (i := storages.get(storage_id(output))) is not None:
                offset = byte_offset(output) - byte_offset(inputs[i])
                view = (offset, output.dtype, output.shape, output.stride())
                self._input_views.append((at, i, view))
            else:
                by_storage.setdefault(storage_id(output), []).append((at, output))
        # The results that the function has made, for each storage.
        self.groups = list(by_storage.values())

    def keep(self, saved: frozenset[int], disown: Disown, graph: Any, copied: bool) -> None:
        activations: list[tuple[int, Tensor]] = []
        self.copied = copied
        self._alone: list[tuple[int, Tensor]] = []
        self._shared: list[tuple[Tensor, list[tuple[int, Tensor]]]] = []
        saved -= {earlier for at, earlier in self._repeated if at not in saved}
        for owned in self.groups:
            group = [(at, disown(tensor)) for at, tensor in owned]
            tensor = group[0][1]
            if tensor is not owned[0][1] and all(at in saved for at, _ in group):
                activations += group
            elif len(group) == 1 and not tensor.storage_offset() and not may_overlap_itself(tensor):
                self._alone += group
            else:
                self._shared.append((bytes_of(tensor), group))
        self.groups = []
        self._batches = _Batches(self._alone)
        self.activations = Activations(activations, graph)

    def copy_out(self, args: list[Any]) -> list[Any]:
        results: list[Any] = list(self._constants)
        self.activations.put_into(results)
        for at, tensor in self._alone:
            results[at] = (
                tensor.new_empty_strided(tensor.shape, tensor.stride())
                if self.copied
                else tensor.detach()
            )
        if self.copied:
            self._batches.empty_into(results)
        for memory, group in self._shared:
            base = memory.clone() if self.copied else memory
            for at, tensor in group:
                results[at] = _like(base, byte_offset(tensor), tensor).detach()
        for at, i in self._passed_on.items():
            results[at] = args[i]
        for at, i, view in self._input_views:
            results[at] = view_of(args[i], *view).detach()
        for at, earlier in self._repeated:
            results[at] = results[earlier]
        return results
