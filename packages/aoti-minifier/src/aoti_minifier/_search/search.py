"""One search from start to end: find the failure, shrink, confirm, write."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from .._case.case import ARCHIVE, Case
from .._case.failure import Failure
from .._case.formats import CASE_FILE, Result, Saved, Search, Status
from .._case.graph import Graph, bodies, results, walk
from .._case.job import Build
from .._commands.inspect import checked
from .._common.files import replacing, write_atomic
from .._errors import BudgetSpentError, MinifierError
from .._input.open import Source
from .._output.folder import (
    ISSUE,
    ORIGINAL,
    OTHERS,
    PROGRAM,
    REPRO,
    clear_result,
    write_case,
    write_result,
)
from .._output.issue import bug_report, count, effort
from .._output.progress import Progress
from .._queries.runner import Answer, Lab
from . import edits, guesses, passes
from .oracle import SAMPLES, Oracle, UnrepeatableError

# Up to this size, one more query looks for a failure that the first one hides.
LOOKS_BEHIND = 50
# A program given in memory is kept for `workaround`, if that leaves the folder small.
KEPT_BYTES = 500_000


@dataclass
class Run:
    source: Source
    out: Path
    lab: Lab
    progress: Progress
    started: float
    tries: int
    granularity: int | None
    skip_sanity: bool = False
    skip_export_errors: bool = True
    oracle: Oracle | None = None
    whole: Case | None = None  # the graph that was given, with eager's values
    original_ops: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    others: dict[str, Failure] = field(default_factory=dict)

    def status(self) -> str:
        best = self.oracle.best.graph if self.oracle else None
        size = count(best.size(), "operator") if best else "looking for the failure"
        return f"{size}, {effort(self.lab.queries, time.monotonic() - self.started)}"

    def to_the_end(self, earlier: Saved | None) -> Result:
        light = self.source.case.setup.target == "aoti" and self.lab.forks
        if not self.lab.forks:
            self.lab.note("each query is a stock build in a new process, as the device requires")
        try:
            if earlier and earlier.search and earlier.case.graph:
                oracle: Oracle | None = self.resume(earlier, earlier.search)
            else:
                oracle = self.start("light" if light else "stock")
            while oracle is not None:
                self.shrink(oracle)
                if result := self.confirm(oracle):
                    return result
                if oracle.build == "stock":
                    raise UnrepeatableError
                self.lab.note(
                    "searched again with stock builds: the light build failed differently"
                )
                oracle = self.start("stock")
        except BudgetSpentError:
            return self.stop("budget_spent")
        except UnrepeatableError:
            return self.stop("unrepeatable")
        self.oracle = None
        return self.stop("no_failure")

    def start(self, build: Build) -> Oracle | None:
        """Find out how the program fails, and make the first large cuts."""
        graph = self.lab.load(self.source.case)
        if isinstance(graph, Graph):
            self.original_ops = graph.size()
            recorded = self.lab.record(self.source.case.with_graph(graph))
            graph = recorded or "a graph that does not run once it is taken apart"
        self.whole = self.source.case.with_graph(graph) if isinstance(graph, Graph) else None
        found = self.find_failure(build)
        if found is None:
            return None
        case, build, answer = found
        assert answer.failure is not None
        self.progress.say(f"found a {answer.failure}".replace("a acc", "an acc"))
        clear_result(self.out)
        self.others.clear()
        oracle = self.new_oracle(case, answer.failure, build)
        self.checkpoint()
        if self.source.path is None and self.source.files[ARCHIVE].stat().st_size <= KEPT_BYTES:
            shutil.copyfile(self.source.files[ARCHIVE], self.out / ORIGINAL)
        if self.whole is None:
            raise self.irreducible(f"it has {graph}")
        if case is self.source.case:
            oracle.best = self.whole

        suspects = guesses.named_by(answer.failure, answer.origins, oracle.graph)
        if answer.failure.kind == "accuracy":
            oracle.adopt(guesses.first_wrong_stretch(self.lab, oracle.best, build))
        else:
            oracle.adopt(guesses.neighbourhoods(oracle.graph, suspects))
        return oracle

    def find_failure(self, build: Build) -> tuple[Case, Build, Answer] | None:
        wanted = self.source.check_str
        # A light build can hide a fault of the wrapper, so only a stock build may acquit.
        trials = [(part, build) for part in self.parts()] + [(self.source.case, build)] * self.tries
        trials += [(self.source.case, "stock")] * (build == "light")
        other = None
        for case, tried in trials:
            answer = self.lab.ask(case, tried, trace=True)
            if case is self.source.case:
                checked(answer)
            if answer.failure and (wanted is None or answer.failure.contains(wanted)):
                if tried != build:
                    self.lab.note("each query is a stock build: the light one hides this failure")
                return case, tried, answer
            other = answer.failure or other
        if other:
            self.lab.note(f"the program has a failure, but not with {wanted!r}: {other}")
        return None

    def parts(self) -> Iterator[Case]:
        """Quarters of the program, for when it is too slow to compile as a whole."""
        if self.skip_sanity and self.whole and self.whole.graph:
            names = [node.name for node in self.whole.graph.nodes]
            length = -(-len(names) // 4)
            for first in range(0, len(names), length or 1):
                yield self.whole.with_graph(edits.keep(self.whole.graph, names[first:][:length]))

    def resume(self, saved: Saved, search: Search) -> Oracle:
        assert saved.failure is not None
        self.lab.add_files({name: self.out / "data" / name for name in saved.case.files()})
        self.lab.queries, self.lab.notes = search.result.queries, list(search.result.notes)
        self.started -= search.result.seconds
        self.original_ops, self.others = search.result.original_ops, search.result.other_failures
        oracle = self.new_oracle(saved.case, saved.failure, search.build)
        oracle.tries, oracle.intermittent = (
            max(search.tries, self.tries),
            search.result.intermittent,
        )
        oracle.proven = True
        self.progress.say(f"going on from the checkpoint: {self.status()}")
        oracle.record()
        oracle.check_steadiness(1)
        return oracle

    def new_oracle(self, case: Case, failure: Failure, build: Build) -> Oracle:
        self.oracle = Oracle(
            self.lab,
            case,
            failure,
            build,
            self.checkpoint,
            self.source.check_str,
            self.tries,
            self.skip_export_errors,
        )
        return self.oracle

    def shrink(self, oracle: Oracle) -> None:
        repeats = 1 if oracle.failure.kind == "timeout" or oracle.build == "stock" else 3
        try:
            passes.minimise(oracle, self.granularity)
            if not oracle.check_steadiness(repeats) or oracle.intermittent:
                passes.minimise(oracle, self.granularity)
        except UnrepeatableError:
            if not oracle.proven and self.source.case.graph is None:
                again = (self.lab.ask(self.source.case, oracle.build) for _ in range(2))
                if all(oracle.matches(answer.failure) for answer in again):
                    raise self.irreducible(
                        "it fails only with its own inputs and outputs"
                    ) from None
            raise
        if self.whole and self.whole.graph and self.original_ops <= LOOKS_BEHIND:
            culprits = {node.name for node in oracle.graph.nodes}
            rest = edits.remove(self.whole.graph, culprits)
            if rest.outputs and len(rest.nodes) < len(self.whole.graph.nodes):
                oracle.explore(self.whole.with_graph(rest))

    def irreducible(self, reason: str) -> MinifierError:
        repro = self.out / REPRO
        return MinifierError(f"cannot shrink this program, since {reason}; {repro} runs it whole")

    def confirm(self, oracle: Oracle) -> Result | None:
        """Write the final files, and see `repro.py` fail in a new process on a stock build."""
        ops = self.write_program(oracle)
        self.checkpoint()
        self.progress.say(f"confirming on a stock build: {self.status()}")
        limits = self.lab.limits
        if (oracle.failure.kind, oracle.failure.stage) != ("timeout", "compile"):
            limits = limits | {"compile": limits[""]}
        tries = SAMPLES + oracle.tries if oracle.intermittent else max(oracle.tries, 2)
        trials = [(oracle.best, self.out)] * tries
        # The server has imported the user's modules, so only a new process can do without them.
        if _may_need_no_imports(oracle.best):
            bare, folder = oracle.best.with_setup(imports=(), paths=()), self.lab.store / "bare"
            write_case(folder, Saved(case=_trimmed(bare)), self.lab.store)
            trials = [(bare, folder)] * oracle.tries + trials
        for case, folder in trials:
            failure = self.lab.run_script(folder / REPRO, case, limits).failure
            if failure and oracle.matches(failure):
                oracle.best, oracle.failure = case, failure
                result = self.result("minified", ops)
                write_atomic(self.out / ISSUE, bug_report(oracle.best, result))
                return self.write(result)
        return None

    def write_program(self, oracle: Oracle, *, verify: bool = True) -> list[str]:
        """Write `minified.pt2`, and return its operators."""
        case, path = self.shown(oracle), self.lab.store / "finished.pt2"
        done = self.lab.call("finish", case, path=str(path))
        self.versions = done["versions"]
        if done["graph"] is not None:
            oracle.best = case.with_graph(msgspec.convert(done["graph"], Graph))
        if verify and done["stripped"] and not oracle.intermittent:
            self.lab.add_files({ARCHIVE: path})
            if not oracle.matches(self.lab.ask(Case(case.setup), oracle.build).failure):
                done = self.lab.call("finish", oracle.best, path=str(path), tidy=False)
            self.lab.add_files(self.source.files)
        with replacing(self.out / PROGRAM) as temporary:
            shutil.copyfile(path, temporary)
        return list(done["ops"])

    def stop(self, status: Status) -> Result:
        """End early, with the best that has been found."""
        self.lab.deadline = float("inf")
        if self.oracle is None:
            result = self.result(status)
            # Time that ran out before anything was found is no reason to lose an earlier result.
            if status == "no_failure":
                clear_result(self.out)
            if not (self.out / CASE_FILE).exists():
                write_result(self.out, result)
            return result
        return self.write(self.result(status, self.write_program(self.oracle, verify=False)))

    def shown(self, oracle: Oracle) -> Case:
        """The smallest case that has been seen to fail."""
        unproven = oracle.best is self.whole and not oracle.proven
        return self.source.case if unproven else oracle.best

    def result(self, status: Status, ops: list[str] | None = None) -> Result:
        oracle, needs = self.oracle, {}
        graph = oracle and (oracle.best.graph or (self.whole and self.whole.graph))
        if oracle and graph and status == "minified":
            needs = passes.needs(graph) | {"settings": list(oracle.best.setup.settings)}
        return Result(
            status=status,
            failure=oracle.failure if oracle else None,
            ops=ops or ([node.op for node in graph.nodes] if graph else []),
            original_ops=self.original_ops,
            queries=self.lab.queries,
            seconds=round(time.monotonic() - self.started, 1),
            needs=needs,
            other_failures=dict(self.others),
            intermittent=bool(oracle and oracle.intermittent),
            notes=list(self.lab.notes),
            versions=self.versions,
        )

    def checkpoint(self) -> None:
        assert self.oracle is not None
        for failure, case in self.oracle.others:
            if not any(failure.same_as(known) for known in self.others.values()):
                name = f"{OTHERS}/{len(self.others) + 1}-{failure.kind}"
                saved = Saved(case=_trimmed(case), failure=failure)
                write_case(self.out / name, saved, self.lab.store, self.hang_limits(failure))
                self.others[name] = failure
                self.progress.say(f"also met, and saved in {name}: {failure}")
        if self.oracle.proven:
            self.progress.say(self.status())
        self.write(self.result("unfinished"))

    def write(self, result: Result) -> Result:
        oracle = self.oracle
        assert oracle is not None
        for note in result.notes:
            self.progress.say(f"note: {note}")
        original = str(self.source.path.resolve()) if self.source.path else ""
        setup, fingerprint = self.source.case.setup, self.source.fingerprint()
        search = Search(fingerprint, original, setup, oracle.build, oracle.tries, result)
        case = self.shown(oracle)
        self.lab.fetch(case)
        saved = Saved(case=_trimmed(case), failure=oracle.failure, search=search)
        write_case(self.out, saved, self.lab.store, self.hang_limits(oracle.failure))
        write_result(self.out, result)
        return result

    def hang_limits(self, failure: Failure) -> dict[str, float] | None:
        if failure.kind != "timeout":
            return None
        return {failure.stage: self.lab.limits.get(failure.stage, self.lab.limits[""])}


def _may_need_no_imports(case: Case) -> bool:
    """Whether there are any, and nothing names them: they may have served the output classes."""
    setup = case.setup
    if case.graph is None or not setup.imports:
        return False
    text = "\n".join([*setup.settings.values(), *setup.statements])
    namespaces = {node.op.partition(".")[0] for node in walk(case.graph.nodes) if "." in node.op}
    return namespaces <= {"aten", "prims"} and not any(name in text for name in setup.imports)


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
            values[name] = passes.PLAINER["values"](tensor)
        elif name in graph.values:
            values[name] = graph.values[name]
    return case.with_graph(replace(graph, values=values))
