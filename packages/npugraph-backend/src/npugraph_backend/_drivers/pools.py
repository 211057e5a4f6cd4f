"""The memory pools of one device's recordings.

A recording keeps addresses in its pool, and owns none of the memory there. So a later capture
reuses all of it, and a pool is only as large as its largest recording.

- The shared pool holds nothing between calls, so its recordings can run in any order.
- An activation pool holds what a forward has saved, until autograd lets go of it. The backward
  reads it in place. A forward that comes first takes another pool.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

# Beyond so many forwards of one graph before a backward, as in a loop, activations are copied out.
_MOST_PENDING = 4


class _Member(Protocol):
    def retire(self) -> None: ...


class _Contents(Protocol):
    def in_use(self) -> bool: ...


class Pool:
    """Lives as long as its recordings: a device refuses the handle of a pool that has ended."""

    def __init__(self, handle: Any, room: int = 0) -> None:
        self.handle, self.nbytes = handle, 0
        self.recordings: weakref.WeakSet[_Member] = weakref.WeakSet()
        self.room = room  # The bytes of activations that it was made for.
        self.contents: _Contents | None = None
        self.filled_by: Hashable = None

    def is_free(self) -> bool:
        return self.contents is None or not self.contents.in_use()

    def retire(self) -> None:
        self.contents = None
        for recording in list(self.recordings):
            recording.retire()


class Pools:
    def __init__(self, new_handle: Callable[[], Any]) -> None:
        self._new_handle = new_handle
        self.forget()

    def forget(self) -> None:
        """Put no further recording into any pool that exists."""
        self._shared: Callable[[], Pool | None] = lambda: None
        self._activations: list[weakref.ref[Pool]] = []

    def private(self) -> Pool:
        return Pool(self._new_handle())

    def shared(self) -> Pool:
        pool = self._shared() or self.private()
        self._shared = weakref.ref(pool)
        return pool

    def can_keep_activations(self, forward: Hashable) -> bool:
        pending = sum(pool.filled_by == forward and not pool.is_free() for pool in self._live())
        return pending < _MOST_PENDING

    def for_activations(self, nbytes: int) -> Pool:
        pools = self._live()
        at = next((i for i, pool in enumerate(pools) if pool.is_free()), len(pools))
        if at < len(pools):
            if nbytes <= pools[at].room:
                return pools[at]
            # Larger tensors fit in none of a pool's blocks, so the pool would grow by all of them,
            # and the backward's too. Smaller shapes are recorded again, in the larger blocks.
            for outgrown in filter(None, (pools[at], self._shared())):
                outgrown.retire()
            self._shared = lambda: None
        pools[at : at + 1] = [Pool(self._new_handle(), nbytes)]
        self._activations = list(map(weakref.ref, pools))
        return pools[at]

    def _live(self) -> list[Pool]:
        return [pool for reference in self._activations if (pool := reference())]
