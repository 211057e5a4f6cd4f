"""The one judge of candidates. Passes propose; this keeps the smallest that fails the same way."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from .._case.case import Case
from .._case.failure import Failure
from .._case.graph import Graph
from .._case.job import Build
from .._case.script import program_source
from .._errors import MinifierError
from .._queries.answer import Answer
from .._queries.runner import QueryRunner

SAMPLES = 8  # further runs of a case that has failed once and passed once
MOST_TRIES = 12
MOST_OTHERS = 10
PATIENCE = 4  # candidates that may pass before the starting point is run again


class UnrepeatableError(Exception):
    """A case that has failed will not fail again."""


@dataclass
class Oracle:
    """Only its own methods assign `best` and `failure`."""

    runner: QueryRunner
    best: Case
    failure: Failure
    build: Build
    on_change: Callable[[Oracle], None] = lambda oracle: None
    check_str: str | None = None
    tries: int = 1  # a candidate fails if any of this many runs does
    skip_export_errors: bool = True
    intermittent: bool = False
    proven: bool = False  # whether `best`, as a graph, has been seen to fail
    original: Case | None = None  # the case that failed, if `best` starts as its conversion
    others: list[tuple[Failure, Case]] = field(default_factory=list)
    _passed: set[str] = field(default_factory=set)
    _rejections: int = 0

    @property
    def graph(self) -> Graph:
        assert self.best.graph is not None
        return self.best.graph

    @property
    def repro(self) -> Case:
        """The smallest case that has been seen to fail."""
        return self.best if self.proven or self.original is None else self.original

    def matches(self, failure: Failure | None) -> bool:
        if failure is None or not failure.same_as(self.failure):
            return False
        return self.check_str is None or failure.contains(self.check_str)

    def adopt(self, candidates: Iterable[Case | Graph]) -> bool:
        """Take the first candidate that fails the same way, however many run in parallel."""
        fresh = self._untried(candidates)
        while batch := list(islice(fresh, self.runner.jobs)):
            if found := self._first_failing(batch):
                self.best, self.failure = found
                first, self.proven = not self.proven, True
                self.on_change(self)
                if first:
                    self.recheck(1)
                return True
            self._passed.update(map(_identity, batch))
            self._rejections += len(batch)
            if not self.proven and self._rejections >= PATIENCE:
                self.recheck(1)
        return False

    def adopt_equivalent(self, graph: Graph) -> None:
        """Take a graph that exports to the same program as `repro`, and so needs no query."""
        self.best, self.original = self.repro.with_graph(graph), None

    def confirm(self, case: Case, script: Path) -> bool:
        """Take `case` if its script fails the same way in a new process on a standard build."""
        limits = self.runner.limits
        if (self.failure.kind, self.failure.stage) != ("timeout", "compile"):
            limits = limits | {"compile": limits[""]}
        failure = self.runner.run_script(script, case, limits).failure
        if failure is None or not self.matches(failure):
            return False
        self.best, self.failure = case, failure
        return True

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
        isolate = self.failure.kind == "accuracy"
        return self.runner.ask_all(cases, self.build, until=until, isolate=isolate)

    def _notice(self, case: Case, answer: Answer) -> None:
        if answer.invalid and answer.stage == "export" and not self.skip_export_errors:
            raise MinifierError(f"a candidate cannot be exported: {answer.invalid}")
        if answer.failure is None or answer.failure.same_as(self.failure):
            return
        if not any(answer.failure.same_as(known) for known, _ in self.others):
            self.others += [(answer.failure, case)] * (len(self.others) < MOST_OTHERS)
            self.on_change(self)

    def explore(self, case: Case) -> None:
        """Run a case to its end, only to see whether it fails in another way."""
        self._notice(case, self.runner.ask(case, self.build))

    def recheck(self, runs: int) -> bool:
        """Run the best case again. If its failure is flaky, allow for that from now on.

        Returns False if earlier verdicts can no longer be trusted.
        """
        if self.intermittent or all(self._fails_again() for _ in range(runs)):
            self.proven = True
            return True
        self._allow_for_flakiness()
        return False

    def _allow_for_flakiness(self) -> None:
        hits = sum(self._fails_again() for _ in range(SAMPLES))
        if not hits:
            raise UnrepeatableError
        self.intermittent = self.proven = True
        # Enough tries to miss a failing candidate only once in twenty times.
        needed = math.ceil(math.log(0.05) / math.log(1 - hits / (SAMPLES + 2)))
        self.tries = max(self.tries, min(needed, MOST_TRIES))
        self._passed.clear()
        self.runner.note(
            f"the failure is flaky: it occurred in {hits} of {SAMPLES + 1} further runs, so "
            f"each candidate got up to {self.tries} tries"
        )

    def _fails_again(self) -> bool:
        return self.matches(self._ask([self.best])[0].failure)

    def record(self) -> bool:
        """Bring the recorded values up to date, after inputs or shapes have changed."""
        graph = self.runner.record(self.best)
        if graph is not None:
            self.best = self.best.with_graph(graph)
        return graph is not None


def _identity(case: Case) -> str:
    return hashlib.sha256(program_source(case).encode(errors="replace")).hexdigest()
