"""The one judge of candidates. Passes propose; this keeps the smallest that fails the same way."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from .._case.case import Case
from .._case.failure import Failure
from .._case.graph import Graph
from .._case.job import Build
from .._case.script import program_source
from .._errors import MinifierError
from .._queries.runner import Answer, Lab

SAMPLES = 8  # further runs of a case that has failed once and passed once
MOST_TRIES = 12
MOST_OTHERS = 10
PATIENCE = 4  # candidates that may pass before the starting point is doubted


class UnrepeatableError(Exception):
    """A case that has failed will not fail again."""


@dataclass
class Oracle:
    lab: Lab
    best: Case
    failure: Failure
    build: Build
    on_change: Callable[[], None] = lambda: None
    check_str: str | None = None
    tries: int = 1  # a candidate fails if any of this many runs does
    skip_export_errors: bool = True
    intermittent: bool = False
    proven: bool = False  # whether `best`, as a graph, has been seen to fail
    others: list[tuple[Failure, Case]] = field(default_factory=list)
    _passed: set[str] = field(default_factory=set)
    _rejections: int = 0

    @property
    def graph(self) -> Graph:
        assert self.best.graph is not None
        return self.best.graph

    def matches(self, failure: Failure | None) -> bool:
        if failure is None or not failure.same_as(self.failure):
            return False
        return self.check_str is None or failure.contains(self.check_str)

    def adopt(self, candidates: Iterable[Case | Graph]) -> bool:
        """Take the first candidate that fails the same way, however many run side by side."""
        fresh = self._untried(candidates)
        while batch := list(islice(fresh, self.lab.jobs)):
            if found := self._first_failing(batch):
                self.best, self.failure = found
                first, self.proven = not self.proven, True
                self.on_change()
                if first:
                    self.check_steadiness(1)
                return True
            self._passed.update(map(_identity, batch))
            self._rejections += len(batch)
            if not self.proven and self._rejections >= PATIENCE:
                self.check_steadiness(1)
        return False

    def _untried(self, candidates: Iterable[Case | Graph]) -> Iterator[Case]:
        seen = {_identity(self.best)}
        for candidate in candidates:
            case = self.best.with_graph(candidate) if isinstance(candidate, Graph) else candidate
            assert case.graph is not None
            key = _identity(case)
            if case.graph.nodes and case.graph.outputs and key not in seen | self._passed:
                seen.add(key)
                yield case

    def _first_failing(self, batch: list[Case]) -> tuple[Case, Failure] | None:
        for _ in range(self.tries):
            answers = list(zip(batch, self._ask(batch), strict=True))
            for case, answer in answers:
                self._notice(case, answer)
            for case, answer in answers:
                if answer.failure and self.matches(answer.failure):
                    return case, answer.failure
            batch = [case for case, answer in answers if not answer.invalid]
        return None

    def _ask(self, cases: list[Case]) -> list[Answer]:
        # There is no need to link and run what must fail in the compiler.
        until = self.failure.stage if self.failure.kind == "compile" else ""
        return self.lab.ask_all(cases, self.build, until=until)

    def _notice(self, case: Case, answer: Answer) -> None:
        if answer.invalid and answer.stage == "export" and not self.skip_export_errors:
            raise MinifierError(f"a candidate cannot be exported: {answer.invalid}")
        if answer.failure is None or answer.failure.same_as(self.failure):
            return
        if not any(answer.failure.same_as(known) for known, _ in self.others):
            self.others += [(answer.failure, case)] * (len(self.others) < MOST_OTHERS)
            self.on_change()

    def explore(self, case: Case) -> None:
        """Run a case to its end, only to see whether it fails in another way."""
        self._notice(case, self.lab.ask(case, self.build))

    def check_steadiness(self, runs: int) -> bool:
        """Run the best case again. If its failure comes and goes, allow for that from now on.

        Returns False if earlier verdicts can no longer be trusted.
        """
        if self.intermittent or all(self._fails_again() for _ in range(runs)):
            self.proven = True
            return True
        self.allow_for_chance()
        return False

    def allow_for_chance(self) -> None:
        hits = sum(self._fails_again() for _ in range(SAMPLES))
        if not hits:
            raise UnrepeatableError
        self.intermittent = self.proven = True
        # Enough tries to miss a failing candidate only once in twenty times.
        needed = math.ceil(math.log(0.05) / math.log(1 - hits / (SAMPLES + 2)))
        self.tries = max(self.tries, min(needed, MOST_TRIES))
        self._passed.clear()
        self.lab.note(
            f"the failure comes and goes: it showed in {hits} of {SAMPLES + 1} further runs, so "
            f"each candidate got up to {self.tries} tries"
        )

    def _fails_again(self) -> bool:
        return self.matches(self._ask([self.best])[0].failure)

    def record(self) -> bool:
        """Bring the recorded values up to date, after inputs or shapes have changed."""
        graph = self.lab.record(self.best)
        if graph is not None:
            self.best = self.best.with_graph(graph)
        return graph is not None


def _identity(case: Case) -> str:
    return hashlib.sha256(program_source(case).encode(errors="replace")).hexdigest()
