"""All that is process-wide: the graphs, the count of live recordings, and the step."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from typing import TYPE_CHECKING

from ._options import Options
from ._report import GraphReport, Kind, Report, Skip, SkipError, SkipWarning

if TYPE_CHECKING:
    from ._drivers.base import Driver
    from ._runner import Runner


class Ledger:
    def __init__(self) -> None:
        self.step = 0
        self.drivers: dict[object, Driver] = {}
        self.accounts: weakref.WeakKeyDictionary[Account, None] = weakref.WeakKeyDictionary()
        self._used: Counter[str] = Counter()
        # Reentrant, since the collector may free a recording at any point.
        self._lock = threading.RLock()

    def reserve(self, needs: dict[str, int], options: Options) -> str | None:
        """Take all of `needs`, whose keys are options, or nothing: then name the one exceeded."""
        with self._lock:
            for name, amount in needs.items():
                if self._used[name] + amount > getattr(options, name):
                    return name
            self._used.update(needs)
            return None

    def release(self, needs: dict[str, int]) -> None:
        with self._lock:
            self._used.subtract(needs)

    def open_accounts(self) -> list[Account]:
        return [account for ref in self.accounts.keyrefs() if (account := ref()) is not None]

    def largest(self) -> Account | None:
        """The graph that holds the most recordings."""
        return max(self.open_accounts(), key=lambda one: one.report().recordings, default=None)


ledger = Ledger()


class Account:
    """What one graph has done."""

    def __init__(self, name: str, kind: Kind, options: Options) -> None:
        self.name, self.kind, self.options = name, kind, options
        self.operators = self.recorded_operators = self.replays = self.unrecorded_calls = 0
        self.runners: weakref.WeakSet[Runner] = weakref.WeakSet()
        self.lasting_skips: list[Skip] = []
        self._skips: dict[Skip, None] = {}

    def open(self) -> None:
        ledger.accounts[self] = None

    def skip(self, skip: Skip, *, lasting: bool = False) -> None:
        """Tell the user, once. A lasting skip is a fact of the graph, and outlives a reset."""
        self.open()
        new = skip not in self._skips and skip not in self.lasting_skips
        if new and lasting:
            self.lasting_skips.append(skip)
        elif new:
            self._skips[skip] = None
        if self.options.strict:
            raise SkipError(f"npugraph, {self.name}: {skip}")
        if new:
            text = f"npugraph falls back in {self.name}: {skip.reason}. {skip.remedy}."
            if skip.file and skip.line:
                warnings.warn_explicit(text, SkipWarning, skip.file, skip.line)
            else:
                warnings.warn(text, SkipWarning, stacklevel=2)

    def reset(self) -> None:
        for runner in list(self.runners):
            runner.reset()
        self.replays = self.unrecorded_calls = 0
        self._skips.clear()

    def report(self) -> GraphReport:
        runners = list(self.runners)
        recordings = [recording for runner in runners for recording in runner.recordings()]
        return GraphReport(
            name=self.name,
            kind=self.kind,
            driver=", ".join(sorted({runner.engine for runner in runners})) or "no driver",
            operators=self.operators,
            recorded_operators=self.recorded_operators if runners else 0,
            recordings=len(recordings),
            replays=self.replays,
            unrecorded_calls=self.unrecorded_calls,
            memory_bytes=sum(recording.own_bytes for recording in recordings)
            + max((recording.shared_bytes for recording in recordings), default=0),
            skips=(*self.lasting_skips, *self._skips),
        )


def report() -> Report:
    """For each graph, its recordings, replays, memory held and skips. It prints well."""
    return Report(tuple(account.report() for account in ledger.open_accounts()))


def reset() -> None:
    """Free every recording and zero the counts. Functions record again when next called."""
    for account in ledger.open_accounts():
        account.reset()
    ledger.accounts.clear()
    ledger.step = 0
    for driver in list(ledger.drivers.values()):
        driver.reset()


def mark_step_begin() -> None:
    """Say that the outputs of earlier calls are no longer needed.

    It matters only under `copy_outputs=False` or `trees=True`: other outputs are yours for good.
    """
    ledger.step += 1
    for driver in list(ledger.drivers.values()):
        driver.mark_step()
