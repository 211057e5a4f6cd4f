"""What the core asks of a driver. A driver records and replays; the core decides when."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from .._ledger import Account
from .._obstacles import Obstacle
from .._piece import Boxed, Piece
from .._report import Kind
from .._source import Place, current_place
from .._torch.basics import Operator

if TYPE_CHECKING:
    from .lengths import Lengths


@dataclass(frozen=True)
class Failure:
    obstacle: Obstacle
    node: fx.Node | None = None
    place: Place = (None, None)


@dataclass(frozen=True)
class Work:
    """A function to record. Without a `piece` it is opaque: only running it tells what it does."""

    run: Boxed
    static: frozenset[int]
    written: frozenset[int]
    piece: Piece | None = None
    addresses_storage: bool = False
    lengths: Lengths | None = None

    def run_slowly(self, args: list[Any]) -> Sequence[Any]:
        """Run it so that `failure` can tell where it is."""
        return self.piece.step_through(args) if self.piece else self.run(args)

    def failure(self, obstacle: Obstacle) -> Failure:
        if self.piece:
            return Failure(obstacle, node=self.piece.running)
        return Failure(obstacle, place=current_place())


class Recording:
    engine: str
    own_bytes: int
    shared_bytes: int  # What it needs of the pool that recordings share.
    # Returns the outputs and empties the list; or None, with nothing done, if the inputs differ.
    replay: Callable[[list[Any]], Sequence[Any] | None]

    def lost_inputs(self) -> set[int]:
        """The inputs that it uses in place and whose memory has been freed."""
        return set()


class Driver(ABC):
    name: str
    on_host = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def record(
        self, work: Work, args: list[Any], account: Account
    ) -> tuple[Sequence[Any], Recording | Failure]:
        """Run `work` exactly once, for the outputs of this call, and record it."""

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

    def trees(self, work: Work, args: list[Any], kind: Kind) -> Boxed | None:
        """`work` under the device's own graph-tree manager, if there is one."""
        return None

    def mark_step(self) -> None:
        return None
