"""Keeps the output folder up to date with a search, so that it can stop and resume at any time."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from .._case.case import ARCHIVE, Case
from .._case.failure import Failure, Unsure
from .._case.formats import CASE_FILE, Result, Saved, SearchState, Status
from .._case.graph import bodies, results, walk
from .._case.script import DATA
from .._common.files import replacing, write_atomic
from .._common.text import counted
from .._input.open import Source
from .._output.folder import (
    ISSUE,
    ORIGINAL,
    OTHERS,
    PROGRAM,
    replace_result,
    write_case,
    write_result,
)
from .._output.issue import bug_report
from .._output.progress import Progress
from .._output.summary import effort
from .._queries.runner import QueryRunner
from . import passes
from .oracle import Oracle

# A program given in memory is kept for `workaround`, if that leaves the folder small.
KEPT_BYTES = 500_000


class Checkpoints:
    def __init__(
        self, source: Source, out: Path, runner: QueryRunner, progress: Progress, started: float
    ) -> None:
        """`started` is the time of `time.monotonic` from which the search's seconds count."""
        self.source, self.out, self.runner, self.progress = source, out, runner, progress
        self.original_ops = 0
        self._started = started
        self._versions: dict[str, str] = {}
        self._others: dict[str, Failure] = {}

    def status(self, oracle: Oracle | None) -> str:
        best = oracle.best.graph if oracle else None
        size = counted(best.size(), "operator") if best else "looking for the failure"
        return f"{size}, {effort(self.runner.queries, time.monotonic() - self._started)}"

    def restore(self, case: Case, result: Result) -> None:
        """Take over the tensors, the effort and the findings of the checkpoint in the folder."""
        self.runner.store.add({name: self.out / DATA / name for name in case.files()})
        self.runner.resume(result.queries, result.notes)
        self._started -= result.seconds
        self.original_ops, self._others = result.original_ops, result.other_failures

    def save_first(self, oracle: Oracle) -> None:
        """Replace any earlier result by the first checkpoint of a new search."""
        self._others.clear()
        replace_result(self.out, self._result(oracle, "unfinished"))
        self.save(oracle)
        if self.source.path is None and self.source.files[ARCHIVE].stat().st_size <= KEPT_BYTES:
            write_atomic(self.out / ORIGINAL, self.source.files[ARCHIVE].read_bytes())

    def save(self, oracle: Oracle) -> None:
        for failure, case in oracle.others:
            if not any(failure.same_as(known) for known in self._others.values()):
                name = f"{OTHERS}/{len(self._others) + 1}-{failure.kind}"
                self.save_case(self.out / name, case, failure)
                self._others[name] = failure
                self.progress.say(f"saved another failure in {name}: {failure}")
        if oracle.proven:
            self.progress.say(self.status(oracle))
        self._write(oracle, self._result(oracle, "unfinished"))

    def save_case(
        self,
        folder: Path,
        case: Case,
        failure: Failure | None = None,
        search: SearchState | None = None,
    ) -> None:
        limits = None
        if failure and failure.kind == "timeout":
            limits = {failure.stage: self.runner.limits.get(failure.stage, self.runner.limits[""])}
        saved = Saved(case=self._with_threads(_trimmed(case)), failure=failure, search=search)
        write_case(folder, saved, self.runner.store.folder, limits)

    def _with_threads(self, case: Case) -> Case:
        """Inductor writes other kernels for another number of threads."""
        return case.with_setup(threads=case.setup.threads or self.runner.threads)

    def save_program(self, oracle: Oracle, *, verify: bool = True) -> list[str]:
        """Write `minified.pt2`, and return its operators."""
        runner, case = self.runner, oracle.repro
        path = runner.store.folder / "finished.pt2"
        final = runner.finish(case, path)
        self._versions = final.versions
        if final.graph is not None:
            oracle.adopt_equivalent(final.graph)
        if verify and final.dropped_checks and not oracle.intermittent:
            runner.store.add({ARCHIVE: path})
            if not oracle.matches(runner.ask(Case(case.setup), oracle.build).failure):
                final = runner.finish(oracle.best, path, drop_checks=False)
            runner.store.add(self.source.files)
        with replacing(self.out / PROGRAM) as temporary:
            shutil.copyfile(path, temporary)
        return final.ops

    def save_confirmed(self, oracle: Oracle, ops: list[str]) -> Result:
        result = self._result(oracle, "minified", ops)
        write_atomic(self.out / ISSUE, bug_report(self._with_threads(oracle.best), result))
        return self._write(oracle, result)

    def save_no_failure(self, unsure: Unsure | None) -> Result:
        status: Status = "inconclusive" if unsure and not unsure.explained else "no_failure"
        result = replace(self._result(None, status), unsure=unsure)
        replace_result(self.out, result)
        return result

    def save_stopped(self, oracle: Oracle | None, status: Status) -> Result:
        """Write the best that a search has found, if it ends without a confirmed repro."""
        if oracle is not None:
            ops = self.save_program(oracle, verify=False)
            return self._write(oracle, self._result(oracle, status, ops))
        result = self._result(None, status)
        # A budget that is spent before anything is found is no reason to lose an earlier result.
        if not (self.out / CASE_FILE).exists():
            write_result(self.out, result)
        return result

    def _result(
        self, oracle: Oracle | None, status: Status, ops: list[str] | None = None
    ) -> Result:
        graph, needs = oracle.best.graph if oracle else None, {}
        if oracle and graph and status == "minified":
            needs = passes.needs(graph) | {"settings": list(oracle.best.setup.settings)}
        return Result(
            status=status,
            failure=oracle.failure if oracle else None,
            ops=ops or (graph.ops() if graph else []),
            original_ops=self.original_ops,
            queries=self.runner.queries,
            seconds=round(time.monotonic() - self._started, 1),
            needs=needs,
            other_failures=dict(self._others),
            intermittent=bool(oracle and oracle.intermittent),
            notes=list(self.runner.notes),
            versions=self._versions,
        )

    def _write(self, oracle: Oracle, result: Result) -> Result:
        for note in result.notes:
            self.progress.say(f"note: {note}")
        original = str(self.source.path.resolve()) if self.source.path else ""
        setup, fingerprint = self.source.case.setup, self.source.fingerprint()
        search = SearchState(fingerprint, original, setup, oracle.build, oracle.tries, result)
        self.runner.fetch(oracle.repro)
        self.save_case(self.out, oracle.repro, oracle.failure, search)
        write_result(self.out, result)
        return result


def _trimmed(case: Case) -> Case:
    """The case without the values of nodes that are gone, and without any intermediate's data."""
    graph = case.graph
    if graph is None:
        return case
    values = {name: graph.values[name] for name in graph.free_names() if name in graph.values}
    inner = [
        name for node in walk(graph.nodes) for body in bodies(node) for name in body.parameters
    ]
    for name in [*results(walk(graph.nodes)), *inner]:
        if tensor := graph.tensor(name):
            values[name] = passes.SIMPLIFICATIONS["values"](tensor)
        elif name in graph.values:
            values[name] = graph.values[name]
    return case.with_graph(replace(graph, values=values))
