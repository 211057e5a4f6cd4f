"""What the core asks of a driver. A driver records and replays; the core decides when."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from .._analysis.lengths import Lengths
from .._analysis.piece import Boxed, Piece
from .._options import Options
from .._report import Kind, Skip
from .._torch.basics import Operator


@dataclass(frozen=True)
class Work:
    """A function to record. Without a `piece` it is opaque: only running it tells what it does."""

    run: Boxed
    static: frozenset[int]
    written: frozenset[int]
    piece: Piece | None = None
    addresses_storage: bool = False
    lengths: Lengths | None = None
    caches: frozenset[int] = frozenset()  # Inputs that are used in place while they stay there.
    unstaged: frozenset[int] = frozenset()  # Inputs that no kernel reads from memory.
    saved: frozenset[int] = frozenset()  # Outputs that only the backward gets.

    def run_node_by_node(self, args: list[Any]) -> Sequence[Any]:
        """Slower than `run`, but keeps `running` up to date."""
        return self.piece.step_through(args) if self.piece else self.run(args)

    @property
    def running(self) -> fx.Node | None:
        return self.piece.running if self.piece else None


class Recording:
    engine: str
    own_bytes: int
    shared_bytes: int  # What it needs of a pool that recordings share.
    pool_id = 0
    replays = 0  # Counted where inputs can be lost.
    retired = False  # It has given up its memory, and fits no call.
    # Returns the outputs and empties the list; or None, with nothing done, if the inputs differ.
    replay: Callable[[list[Any]], Sequence[Any] | None]

    def lost_inputs(self) -> set[int]:
        """The inputs that it uses in place and whose memory has been freed."""
        return set()


class Attempt(NamedTuple):
    """The outputs of the call that was to be recorded, and what came of that."""

    outputs: Sequence[Any]
    recording: Recording | None = None
    skip: Skip | None = None  # Why there is no recording, or why it is a slow one.
    node: fx.Node | None = None  # The node that could not be recorded.


class Driver(ABC):
    name: str
    on_host = can_pause = False
    # How often `mark_step_begin` has been called. It is one count for all drivers, later ones too.
    step = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def record(self, work: Work, args: list[Any], options: Options, kind: Kind) -> Attempt:
        """Run `work` exactly once, for the outputs of this call, and record it."""

    def record_in_steps(
        self, work: Work, args: list[Any], options: Options
    ) -> Generator[None, None, Attempt]:
        """`record`, with pauses in which the thread may do anything. Only if it `can_pause`."""
        raise NotImplementedError

    @abstractmethod
    def reset(self) -> None:
        """Free what recordings share."""

    def is_capturing(self) -> bool:
        return False

    def needs(self, work: Work) -> dict[str, int]:
        """What a recording takes of the device's own budgets, by the option that sets each."""
        return {}

    def length_arguments(self, op: Operator, named: Mapping[str, Any]) -> Sequence[str]:
        """The arguments on the host that a replay can change, if this call has such a form."""
        return ()

    def replacement_for(self, op: Operator) -> Callable[..., Any] | None:
        """What to call for an operator that behaves differently inside and outside a recording."""
        return None

    def trees(self, work: Work, args: list[Any], kind: Kind) -> Boxed | None:
        """`work` under the device's own graph-tree manager, if there is one."""
        return None

    def mark_step(self) -> None:
        return None
