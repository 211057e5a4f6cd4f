"""The recordings of one function: replay one that fits, else record, else run unrecorded."""

from __future__ import annotations

import dataclasses
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import fx

from .._analysis.layouts import is_recordable, layout_of
from .._analysis.piece import Boxed
from .._analysis.recordable import located, skip_for
from .._analysis.source import frame_of
from .._common.text import error_line
from .._drivers.base import Attempt, Driver, Recording, Work
from .._report import Skip
from .._torch.basics import plain_execution
from .pacing import Pending, at_once, copies_of
from .registry import GraphStats, registry

# After so many failed recordings, or moves of one parameter, more are taken for certain.
_MOST_TRIES = 3
# Recording takes as long as several calls. Past so many shapes, most are unlikely to recur.
_FEW_SHAPES = 16
_CALLS_BEFORE_RECORDING = 3
_MOST_WAITING = 10_000
# A cache is used in place unless it keeps moving within so few replays, or lies in so many places.
_FEW_REPLAYS = 3
_MOST_PLACES = 128
# Of an unrecorded call's own time, how much it adds to work on a pending recording.
_SHARE = 0.5


def _nothing_recorded(args: list[Any]) -> None:
    return None


class Runner:
    def __init__(
        self,
        work: Work,
        driver: Driver,
        stats: GraphStats,
        cut: Callable[[fx.Node, Skip], bool] | None = None,
    ) -> None:
        self._work, self._driver, self._stats, self._cut = work, driver, stats, cut
        self._unkeyed = work.static | (work.lengths.inputs if work.lengths else frozenset())
        self._lock = threading.RLock()
        self._can_pause = (
            stats.options.dynamic
            and not stats.options.strict
            and driver.can_pause
            and work.piece is not None
            and not (work.addresses_storage or work.piece.acts_beyond_its_tensors())
        )
        if self._can_pause and work.piece:
            work.piece.prepare()
        self.engine = driver.name
        self.reset()
        stats.runners.add(self)

    def reset(self) -> None:
        with self._lock:
            self.replay_last: Callable[[list[Any]], Sequence[Any] | None] = _nothing_recorded
            self._recordings: dict[Hashable, list[Recording]] = {}
            self._failed: set[Hashable] = set()
            self._moves: Counter[int] = Counter()
            self._waiting: Counter[Hashable] = Counter()
            self._at_cap: dict[str, Skip] = {}
            self._tree: Boxed | None = None
            self._pending: Pending | None = None

    def recordings(self) -> list[Recording]:
        return [one for same in list(self._recordings.values()) for one in same if not one.retired]

    def run(self, args: list[Any]) -> Sequence[Any]:
        outputs = self.replay_last(args)
        if outputs is None:
            with plain_execution():
                return self._run_slow_path(args)
        self._stats.replays += 1
        return outputs

    def replay(self, args: list[Any]) -> Sequence[Any] | None:
        """None, with nothing done, unless a call with just such inputs has been recorded."""
        if self._work.lengths:
            return None
        outputs = self.replay_last(args)
        if outputs is None:
            with plain_execution():
                return self._replay(self._key_of(args), args)
        self._stats.replays += 1
        return outputs

    def _key_of(self, args: list[Any]) -> Hashable:
        return tuple(layout_of(arg) for i, arg in enumerate(args) if i not in self._unkeyed)

    def _run_slow_path(self, args: list[Any]) -> Sequence[Any]:
        self._stats.register()
        if self._stats.options.trees and (tree := self._in_trees(args)):
            self._stats.replays += 1
            return tree(args)
        key = self._key_of(args)
        outputs = self._replay(key, args)
        if outputs is None and key not in self._failed and len(self._failed) < _MOST_TRIES:
            if self._records_in_steps(key):
                return self._run_and_record_a_little(key, args)
            with self._lock:
                # Another thread may have recorded it meanwhile.
                outputs = self._replay(key, args)
                if outputs is None:
                    outputs = self._record(key, args)
        if outputs is None:
            self._stats.unrecorded_calls += 1
            return self._work.run(args)
        return outputs

    def _replay(self, key: Hashable, args: list[Any]) -> Sequence[Any] | None:
        for recording in self._recordings.get(key, ()):
            outputs = recording.replay(args)
            if outputs is not None:
                self.replay_last = recording.replay
                self._stats.replays += 1
                return outputs
        return None

    def _record(self, key: Hashable, args: list[Any]) -> Sequence[Any] | None:
        """The warm-up is the call itself, so it has nothing to undo. None if nothing has run."""
        if self._driver.is_capturing():
            return None  # The caller's own graph is recording these operators.
        self._drop_stale(key)
        if not self._is_worth_recording(key):
            return None
        if not (reservation := self._reserve(args)):
            return None
        with reservation:
            attempt = self._driver.record(self._work, args, self._stats.options, self._stats.kind)
            self._stats.unrecorded_calls += attempt.recording is None
            self._keep(key, attempt, reservation)
        return attempt.outputs

    def _reserve(self, args: list[Any]) -> ExitStack | None:
        """A place under the caps, which closing gives back. None if the call cannot be recorded."""
        needs = {"max_recordings": 1, **self._driver.needs(self._work)}
        if odd := [i for i, arg in enumerate(args) if not is_recordable(arg)]:
            kind = type(args[odd[0]]).__name__
            reason = f"input {odd[0]}, a {kind}, is neither a plain dense tensor nor a number"
            self._skip(skip_for("unsupported_input", reason))
        elif limit := registry.reserve(needs, self._stats.options):
            self._skip(self._explain_cap(limit))
        else:
            reservation = ExitStack()
            reservation.callback(registry.release, needs)
            return reservation
        return None

    def _keep(self, key: Hashable, attempt: Attempt, reservation: ExitStack) -> None:
        recording = attempt.recording
        if recording is None:
            return self._give_up(key, attempt)
        weakref.finalize(recording, reservation.pop_all().close)
        if attempt.skip:
            self._stats.skip(attempt.skip)
        self._recordings[key] = [*self._recordings.get(key, ()), recording]
        self.replay_last, self.engine = recording.replay, recording.engine
        return None

    def _records_in_steps(self, key: Hashable) -> bool:
        """The first shape has just waited for its trace, so it is recorded at once."""
        new = bool(self._recordings) and key not in self._recordings
        return self._can_pause and new and not at_once.get()

    def _run_and_record_a_little(self, key: Hashable, args: list[Any]) -> Sequence[Any]:
        new = None  # It is kept only if the call itself succeeds.
        if self._lock.acquire(blocking=False):
            try:
                if self._pending is None and self._is_worth_recording(key):
                    new = Pending(self._steps(key, copies_of(args, self._work)))
            finally:
                self._lock.release()
        self._stats.unrecorded_calls += 1
        start = time.perf_counter()
        outputs = self._work.run(args)
        if self._lock.acquire(blocking=False):
            pending, self._pending = self._pending or new, None
            try:
                if pending and not pending.advance(_SHARE * (time.perf_counter() - start)):
                    self._pending = pending
            finally:
                self._lock.release()
        return outputs

    def _steps(self, key: Hashable, args: list[Any]) -> Generator[None, None, None]:
        if reservation := self._reserve(args):
            with reservation:
                try:
                    attempt = yield from self._driver.record_in_steps(
                        self._work, args, self._stats.options
                    )
                except Exception as error:  # The call that does this step has its results.
                    reason = f"a shape could not be recorded: {error_line(error)}"
                    attempt = Attempt((), None, skip_for("failed", reason))
                if key not in self._recordings:
                    self._keep(key, attempt, reservation)

    def _sightings_suffice(self, key: Hashable) -> bool:
        if len(self._recordings) < _FEW_SHAPES:
            return True
        if len(self._waiting) >= _MOST_WAITING:
            self._waiting.clear()
        self._waiting[key] += 1
        return self._waiting[key] >= _CALLS_BEFORE_RECORDING

    def _is_worth_recording(self, key: Hashable) -> bool:
        wanted = key in self._recordings or self._stats.options.strict or at_once.get()
        if wanted or self._sightings_suffice(key):
            return True
        reason = f"it has met over {_FEW_SHAPES} shapes, so a new one is recorded only if it recurs"
        self._skip(skip_for("many_shapes", reason))
        return False

    def _explain_cap(self, limit: str) -> Skip:
        if limit not in self._at_cap:
            cap, holder = getattr(self._stats.options, limit), registry.largest() or self._stats
            self._at_cap[limit] = skip_for(
                "cap",
                f"the process is at {limit}={cap}, so new shapes run as is",
                f"Pad the inputs of {holder.name}, which holds the most, to a few shapes; or raise "
                f"{limit}, or call reset()",
            )
        return self._at_cap[limit]

    def _give_up(self, key: Hashable, attempt: Attempt) -> None:
        skip, node = attempt.skip, attempt.node
        assert skip is not None
        if node is not None and self._cut and self._cut(node, skip):
            return
        self._stats.skip(located(skip, frame_of(node)) if node else skip)
        self._failed.add(key)

    def _drop_stale(self, key: Hashable) -> None:
        """Free recordings whose memory or inputs are gone, and copy an input that keeps moving."""
        work, self.replay_last = self._work, _nothing_recorded
        lost = {recording: recording.lost_inputs() for recording in self._recordings.get(key, ())}
        for other, same in list(self._recordings.items()):
            self._recordings[other] = [one for one in same if not (one.retired or lost.get(one))]
        moved = [
            inputs if recording.replays < _FEW_REPLAYS else inputs - work.caches
            for recording, inputs in lost.items()
        ]
        self._moves.update(set().union(*moved))
        moving = {i for i in work.static | work.caches if self._moves[i] >= _MOST_TRIES}
        if len(lost) >= _MOST_PLACES:
            moving |= work.caches
        self._work = dataclasses.replace(
            work, static=work.static - moving, caches=work.caches - moving
        )
        if caches := moving & work.caches:
            reason = f"input {min(caches)} keeps moving, so each call copies it to write a part"
            # Other inputs are copied too, so `strict` has no reason to refuse this.
            self._skip(skip_for("moving_cache", reason), raises=False)
        if parameters := moving & work.static:
            reason = f"input {min(parameters)} keeps moving in memory, so each call copies it"
            self._skip(skip_for("moving_parameter", reason))

    def _in_trees(self, args: list[Any]) -> Boxed | None:
        with self._lock:
            if self._tree is None:
                tree = self._driver.trees(self._work, args, self._stats.kind)
                if tree is None:
                    reason = f"the {self._driver.name} driver has no graph-tree manager for this"
                    self._skip(skip_for("no_trees", reason, "Leave out the option trees"))
                else:
                    self._tree, self.engine = tree, f"{self._driver.name} trees"
            return self._tree

    def _skip(self, skip: Skip, raises: bool = True) -> None:
        piece = self._work.piece
        self._stats.skip(located(skip, frame_of(*piece.nodes) if piece else None), raises=raises)
