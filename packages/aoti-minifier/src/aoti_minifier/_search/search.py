"""One search from start to end: find the failure, shrink the case, and confirm the repro."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._case.case import Case
from .._case.failure import Unsure
from .._case.formats import Result, Saved, SearchState, Status
from .._case.graph import Graph, walk
from .._case.job import Build
from .._errors import BudgetSpentError, IrreducibleError, MinifierError
from .._input.open import Source
from .._output.folder import REPRO
from .._output.progress import Progress
from .._queries.answer import Answer
from .._queries.runner import QueryRunner
from . import edits, guesses, passes
from .checkpoints import Checkpoints
from .oracle import SAMPLES, Oracle, UnrepeatableError

# Up to this many operators, one more query looks for a failure that the first one hides.
HIDDEN_FAILURE_LIMIT = 50


@dataclass(frozen=True)
class SearchOptions:
    tries: int = 1
    max_granularity: int | None = None
    skip_sanity: bool = False
    skip_export_errors: bool = True


class Search:
    def __init__(
        self,
        source: Source,
        out: Path,
        runner: QueryRunner,
        progress: Progress,
        options: SearchOptions,
        started: float,
    ) -> None:
        self.source, self.out, self.runner = source, out, runner
        self.progress, self.options = progress, options
        self.checkpoints = Checkpoints(source, out, runner, progress, started)
        self.oracle: Oracle | None = None
        self.whole: Case | None = None  # the graph that was given, with eager's values
        self.unsure: Unsure | None = None  # from the last query on the program that was given

    def status(self) -> str:
        return self.checkpoints.status(self.oracle)

    def run(self, earlier: Saved | None) -> Result:
        if not self.runner.forks:
            self.runner.note(
                "each query is a standard build in a new process, as the device requires"
            )
        try:
            if earlier and earlier.search and earlier.case.graph:
                oracle: Oracle | None = self.resume(earlier, earlier.search)
            else:
                oracle = self.start(self.runner.fastest_build(self.source.case))
            while oracle is not None:
                self.shrink(oracle)
                if result := self.confirm(oracle):
                    return result
                if oracle.build == Build.STANDARD:
                    raise UnrepeatableError
                self.runner.note(
                    "searched again with standard builds, since the fast build failed differently"
                )
                oracle = self.start(Build.STANDARD)
        except BudgetSpentError:
            return self.stop(self.oracle, "budget_spent")
        except UnrepeatableError:
            return self.stop(self.oracle, "unrepeatable")
        if not self.runner.accuracy:
            self.runner.note("the results were not compared with eager's")
        return self.checkpoints.save_no_failure(self.unsure)

    def start(self, build: Build) -> Oracle | None:
        """Find out how the program fails, and make the first large cuts."""
        graph = self.runner.load(self.source.case)
        if isinstance(graph, Graph):
            self.checkpoints.original_ops = graph.size()
            recorded = self.runner.record(self.source.case.with_graph(graph))
            graph = recorded or "a graph that does not run once it is written as source"
        self.whole = self.source.case.with_graph(graph) if isinstance(graph, Graph) else None
        found = self.find_failure(build)
        if found is None:
            return None
        case, build, answer = found
        failure = answer.failure
        assert failure is not None
        self.progress.say(f"found {'an' if failure.kind == 'accuracy' else 'a'} {failure}")
        # Passes edit graphs, so they start from the graph of the program that failed.
        converted = self.whole if case is self.source.case else None
        oracle = self.oracle = Oracle(
            self.runner,
            converted or case,
            failure,
            build,
            on_change=self.checkpoints.save,
            check_str=self.source.check_str,
            tries=self.options.tries,
            skip_export_errors=self.options.skip_export_errors,
            original=case if converted else None,
        )
        self.checkpoints.save_first(oracle)
        if self.whole is None:
            raise self.irreducible(f"it has {graph}")

        if failure.kind == "accuracy":
            oracle.adopt(guesses.first_wrong_segment(self.runner, oracle.best, build))
        else:
            suspects = guesses.named_by(failure, answer.origins, oracle.graph)
            oracle.adopt(guesses.neighbourhoods(oracle.graph, suspects))
        return oracle

    def find_failure(self, build: Build) -> tuple[Case, Build, Answer] | None:
        given, wanted = self.source.case, self.source.check_str
        trials = [(part, build) for part in self.quarters()] + [(given, build)] * self.options.tries
        # A fast build can hide a fault of the wrapper, so only a standard build may find none.
        trials += [(given, Build.STANDARD)] * (build == Build.FAST)
        other = None
        for case, tried in trials:
            answer = self.runner.ask(case, tried, trace=True)
            if case is given:
                self.unsure = answer.require_valid().unsure
            if answer.failure and (wanted is None or answer.failure.contains(wanted)):
                if tried != build:
                    self.runner.note(
                        "each query is a standard build, since the fast build hides this failure"
                    )
                return case, tried, answer
            other = answer.failure or other
        if other:
            self.runner.note(f"the program has a failure, but not with {wanted!r}: {other}")
        return None

    def quarters(self) -> Iterator[Case]:
        """Quarters of the program, for when it is too slow to compile as a whole."""
        if self.options.skip_sanity and self.whole and self.whole.graph:
            names = [node.name for node in self.whole.graph.nodes]
            length = -(-len(names) // 4)
            for first in range(0, len(names), length or 1):
                yield self.whole.with_graph(edits.keep(self.whole.graph, names[first:][:length]))

    def resume(self, saved: Saved, state: SearchState) -> Oracle:
        assert saved.failure is not None
        self.checkpoints.restore(saved.case, state.result)
        oracle = self.oracle = Oracle(
            self.runner,
            saved.case,
            saved.failure,
            state.build,
            on_change=self.checkpoints.save,
            check_str=self.source.check_str,
            tries=max(state.tries, self.options.tries),
            skip_export_errors=self.options.skip_export_errors,
            intermittent=state.result.intermittent,
            proven=True,
        )
        self.progress.say(f"resuming from the checkpoint: {self.status()}")
        oracle.record()
        oracle.recheck(1)
        return oracle

    def shrink(self, oracle: Oracle) -> None:
        repeats = 1 if oracle.failure.kind == "timeout" or oracle.build == Build.STANDARD else 3
        try:
            passes.minimise(oracle, self.options.max_granularity)
            if not oracle.recheck(repeats) or oracle.intermittent:
                passes.minimise(oracle, self.options.max_granularity)
        except UnrepeatableError:
            if not oracle.proven and self.source.case.graph is None:
                again = (self.runner.ask(self.source.case, oracle.build) for _ in range(2))
                if all(oracle.matches(answer.failure) for answer in again):
                    raise self.irreducible(
                        "it fails only with its own inputs and outputs"
                    ) from None
            raise
        whole = self.whole
        if whole and whole.graph and self.checkpoints.original_ops <= HIDDEN_FAILURE_LIMIT:
            rest = edits.remove(whole.graph, {node.name for node in oracle.graph.nodes})
            if rest.outputs and len(rest.nodes) < len(whole.graph.nodes):
                oracle.explore(whole.with_graph(rest))

    def irreducible(self, reason: str) -> MinifierError:
        repro = self.out / REPRO
        return IrreducibleError(
            f"cannot shrink this program, since {reason}; {repro} runs all of it"
        )

    def confirm(self, oracle: Oracle) -> Result | None:
        """Write the final files, and see `repro.py` fail in a new process on a standard build."""
        ops = self.checkpoints.save_program(oracle)
        self.checkpoints.save(oracle)
        self.progress.say(f"confirming on a standard build: {self.status()}")
        tries = SAMPLES + oracle.tries if oracle.intermittent else max(oracle.tries, 2)
        trials = [(oracle.best, self.out)] * tries
        # The server has imported the user's modules, so only a new process can run without them.
        if _may_need_no_imports(oracle.best):
            bare = oracle.best.with_setup(imports=(), paths=(), import_files={})
            folder = self.runner.store.folder / "bare"
            self.checkpoints.save_case(folder, bare)
            trials = [(bare, folder)] * oracle.tries + trials
        if any(oracle.confirm(case, folder / REPRO) for case, folder in trials):
            return self.checkpoints.save_confirmed(oracle, ops)
        return None

    def stop(self, oracle: Oracle | None, status: Status) -> Result:
        """End early, with the best that has been found."""
        self.runner.lift_deadline()
        return self.checkpoints.save_stopped(oracle, status)


def _may_need_no_imports(case: Case) -> bool:
    """Whether there are any, and nothing names them: they may have served the output classes."""
    setup = case.setup
    if case.graph is None or not setup.imports:
        return False
    text = "\n".join([*setup.settings.values(), *setup.statements])
    namespaces = {node.op.partition(".")[0] for node in walk(case.graph.nodes) if "." in node.op}
    return namespaces <= {"aten", "prims"} and not any(name in text for name in setup.imports)
