"""Pair the items of two lists, by keys that go from strict to loose."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Pairing(NamedTuple, Generic[T]):
    pairs: list[tuple[T, T]]
    removed: list[T]
    added: list[T]


def pair(before: Sequence[T], after: Sequence[T], *keys: Callable[[T], Hashable]) -> Pairing[T]:
    """What one key leaves unpaired is tried with the next."""
    pairs, removed, added = [], list(before), list(after)
    for key in keys:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, item in enumerate(removed):
            waiting[key(item)].append(index)
        taken, left = set(), []
        for item in added:
            if queue := waiting[key(item)]:
                taken.add(queue[0])
                pairs.append((removed[queue.popleft()], item))
            else:
                left.append(item)
        removed, added = [item for i, item in enumerate(removed) if i not in taken], left
    return Pairing(pairs, removed, added)
