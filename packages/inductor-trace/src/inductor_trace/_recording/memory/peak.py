"""Follow one device's blocks through allocations and frees, and keep those alive at the peak."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._format.times import LineMemory, Memory, Phase, Role, Sample

Place = tuple[str, int] | None
_SAMPLES, _LINES = 200, 500


class Where(NamedTuple):
    """What the program was doing when memory was allocated or freed."""

    place: Place
    phase: Phase
    backward: int
    """How many backward passes have begun."""
    step: int


class Change(NamedTuple):
    time_ns: float
    address: int
    bytes: int
    where: Where


@dataclass(slots=True)
class Block:
    bytes: int
    made: Where
    held_as: Role = "temporary"
    freed: Where | None = None

    @property
    def role(self) -> Role:
        """Most roles show in the lifetime alone, also for tensors that Python never sees."""
        if self.held_as != "temporary":
            return self.held_as
        made, freed = self.made, self.freed
        dies_in_backward = freed is not None and freed.phase == "backward"
        if made.phase == "backward":
            within = dies_in_backward and freed is not None and freed.backward == made.backward
            return "temporary" if within else "gradient"
        return "saved for backward" if dies_in_backward else "temporary"


class Peak:
    def __init__(self, device: str) -> None:
        self.device, self.bytes = device, 0
        self._live: dict[int, Block] = {}
        self._live_bytes = 0
        self._at_peak: list[Block] = []
        self._where: Where | None = None
        self._step, self._samples = -1, list[Sample]()
        self._peak_samples = self._samples
        self._unseen: dict[int, Block] = {}

    def add(self, changes: Sequence[Change], held: Mapping[int, Block] | None) -> None:
        """`held` is what Python holds after these changes, if that has been looked for.

        What it holds and no change has made was there before, or was made by another thread.
        """
        sizes = {address: block.bytes for address, block in self._live.items()}
        totals = list(itertools.accumulate(_growths(sizes, changes), initial=self._live_bytes))[1:]
        owners = _owners(held or {}, sizes)
        if held is not None:
            self._unseen = {a: block for a, block in held.items() if a not in owners}
        unseen = sum(block.bytes for block in self._unseen.values())
        highest = max(reversed(range(len(totals))), key=totals.__getitem__, default=None)
        for index, (change, total) in enumerate(zip(changes, totals, strict=True)):
            if old := self._live.pop(change.address, None):
                old.freed = change.where
            if change.bytes > 0:
                self._live[change.address] = Block(change.bytes, change.where)
            self._live_bytes = total
            self._sample(change, total + unseen)
            # Of equal peaks the last is kept, since the first step is the least typical.
            if index == highest and total + unseen >= self.bytes:
                self.bytes, self._where = total + unseen, change.where
                self._at_peak = [*self._live.values(), *self._unseen.values()]
                self._peak_samples = self._samples
        for address, block in (held or {}).items():
            if address in owners:
                self._live[owners[address]].held_as = block.held_as

    def memory(self) -> Memory:
        groups: defaultdict[tuple[Place, Role], list[int]] = defaultdict(list)
        for block in self._at_peak:
            groups[block.made.place, block.role].append(block.bytes)
        ranked = sorted(groups.items(), key=lambda item: -sum(item[1]))
        rest: defaultdict[tuple[Place, Role], list[int]] = defaultdict(list)
        for (_, role), sizes in ranked[_LINES:]:
            rest[None, role] += sizes
        lines = [
            LineMemory(file, line, sum(sizes), role, len(sizes), max(sizes))
            for (place, role), sizes in [*ranked[:_LINES], *rest.items()]
            for file, line in [place or (None, None)]
        ]
        samples = _reduced(self._peak_samples)
        file, line = (self._where and self._where.place) or (None, None)
        return Memory(
            device=self.device,
            peak_bytes=self.bytes,
            peak_file=file,
            peak_line=line,
            peak_phase=self._where.phase if self._where else "forward",
            lines=tuple(sorted(lines, key=lambda item: -item.bytes)),
            step=tuple(Sample(s.time_us - samples[0].time_us, s.bytes, s.phase) for s in samples),
        )

    def _sample(self, change: Change, total: int) -> None:
        if change.where.step != self._step:
            self._step, self._samples = change.where.step, []
        self._samples.append(Sample(change.time_ns / 1e3, total, change.where.phase))
        if len(self._samples) > 100 * _SAMPLES:
            self._samples[:] = _reduced(self._samples)


def _growths(sizes: dict[int, int], changes: Sequence[Change]) -> list[int]:
    """Updates `sizes`. A free can be of an unknown block, and another thread's free goes unseen."""
    growths = []
    for change in changes:
        growths.append(max(change.bytes, 0) - sizes.get(change.address, 0))
        sizes[change.address] = max(change.bytes, 0)
    return growths


def _owners(addresses: Iterable[int], sizes: Mapping[int, int]) -> dict[int, int]:
    """The live block that each address lies in. A mapped file is one block for many storages."""
    starts, found = sorted(start for start, size in sizes.items() if size), {}
    for address in addresses:
        index = bisect.bisect(starts, address) - 1
        if index >= 0 and address < starts[index] + sizes[starts[index]]:
            found[address] = starts[index]
    return found


def _reduced(samples: Sequence[Sample]) -> list[Sample]:
    """The highest and the last sample of each of equal spans of time."""
    if len(samples) <= 2 * _SAMPLES:
        return list(samples)
    start, span = samples[0].time_us, (samples[-1].time_us - samples[0].time_us) / _SAMPLES or 1
    kept = [samples[0]]
    for _, found in itertools.groupby(samples[1:], lambda it: (it.time_us - start) // span):
        group = list(found)
        kept += dict.fromkeys([max(group, key=lambda it: it.bytes), group[-1]])
    return kept
