"""From a fault that a program showed to its stage, a small repro and a verified workaround."""

from __future__ import annotations

import dataclasses
import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .._case.case import Case, Setup
from .._case.diagnosis import Finding
from .._case.failure import Failure, Kind
from .._case.formats import CASE_FILE, Result, read_saved
from .._case.graph import walk
from .._case.watching import Fault, shared_place
from .._errors import BudgetSpentError, InputError, IrreducibleError, MachineError, MinifierError
from .._input.imports import is_importable_script
from .._input.open import Source, open_source
from .._output.folder import REPRO, read_result
from .._output.progress import Progress
from .._queries.runner import QueryRunner
from .._search import remedies, stages
from .._search.remedies import Remedy
from .._search.search import Search, SearchOptions


@dataclasses.dataclass
class Fix:
    finding: Finding
    script: Path
    out: Path
    folder: Path  # of the repro
    progress: Progress
    deadline: float
    timeout: float
    verify: Callable[[Finding, Remedy, str], bool]  # given the remedy's code
    save: Callable[[], None]

    def run(self) -> None:
        finding, fault = self.finding, self.finding.fault
        if fault.compiler in ("dynamo", "export"):
            self._try(_for_tracing(fault), Setup())
        elif not any(self._from_case(*attempt) for attempt in self._attempts()):
            finding.stage = finding.stage or f"backend {fault.compiler}"
            finding.notes.append(
                f"there is no repro, since {fault.unsaved or 'the saved graph does not fail alone'}"
            )
            self._try(_last_resorts(fault, None), Setup())
        finding.done = "finished"

    def _attempts(self) -> Iterator[tuple[Path, list[str]]]:
        """Each case, and then each with the script imported, which may change the compiler."""
        for imports in [[], *[[str(self.script)]] * is_importable_script(self.script)]:
            yield from ((self.out / case, imports) for case in self.finding.fault.cases)

    def _from_case(self, path: Path, imports: list[str]) -> bool:
        """Returns False if this case does not fail."""
        finding = self.finding
        try:
            with (
                open_source(path, imports=imports) as source,
                QueryRunner(
                    source, timeout=self.timeout, deadline=self.deadline, follows_run=True
                ) as runner,
            ):
                result = self._minify(source, runner)
                if result.status == "budget_spent" and result.failure is None:
                    raise BudgetSpentError
                if not _is_alike(result.failure, finding.kind):
                    shutil.rmtree(self.folder)
                    return False
                finding.ops, finding.done = result.ops, "minified"
                finding.repro = str((self.folder / REPRO).relative_to(self.out))
                others = (
                    f"another failure, in {self.folder.name}/{k}: {v}"
                    for k, v in result.other_failures.items()
                )
                finding.notes = list(dict.fromkeys([*finding.notes, *others]))
                self.save()
                if result.status == "budget_spent":
                    raise BudgetSpentError
                if result.status == "unrepeatable":
                    finding.notes.append("the repro does not fail every time")
                self._from_repro(runner)
        except MachineError:
            raise
        except (InputError, MinifierError) as error:
            finding.notes.append(f"{path.name} could not be minified: {error}")
            return False
        return True

    def _minify(self, source: Source, runner: QueryRunner) -> Result:
        earlier = read_saved(self.folder) if (self.folder / CASE_FILE).exists() else None
        if earlier and earlier.search:
            case = dataclasses.replace(source, case=Case(earlier.search.setup, source.case.graph))
            if earlier.search.fingerprint == case.fingerprint():
                source, result = case, earlier.search.result
                if result.status == "minified" and result == read_result(self.folder):
                    return result
            else:
                earlier = None
        if not earlier:
            self.progress.say("looking for the stage at fault")
            case_found = stages.earliest_target(runner, source.case, self.finding.kind)
            source = dataclasses.replace(source, case=case_found)
        self.folder.mkdir(exist_ok=True)
        search = Search(
            source, self.folder, runner, self.progress, SearchOptions(), time.monotonic()
        )
        with self.progress.live(search.status):
            try:
                return search.run(earlier)
            except IrreducibleError as error:
                self.finding.notes.append(str(error))
                return read_result(self.folder) or Result(status="unfinished", failure=None)

    def _from_repro(self, runner: QueryRunner) -> None:
        with open_source(self.folder) as small:
            runner.store.add(small.files)
        saved = small.saved
        assert saved and saved.search and saved.failure
        build, tries = saved.search.build, saved.search.tries
        found = stages.Stages(
            runner, saved.case, saved.failure, lambda c: stages.fails(runner, c, build, tries)
        )
        with self.progress.live(lambda: "looking for a workaround"):
            self.finding.stage = self.finding.stage or found.name()
            self.save()
            self.progress.say(f"the stage at fault: {self.finding.stage}")
            narrow = itertools.islice(found.remedies(self.finding.stage), remedies.MOST_VERIFIED)
            last = _last_resorts(self.finding.fault, saved.case)
            self._try(itertools.chain(narrow, last), saved.search.setup)

    def _try(self, candidates: Iterator[Remedy], setup: Setup) -> None:
        for remedy in candidates:
            self.progress.say(f"running the program again, to {remedy.description}")
            code = self.finding.behind + remedy.for_script(setup)
            if self.verify(self.finding, remedy, code):
                self.finding.workaround, self.finding.effect = code, remedy.description
                return


def _is_alike(failure: Failure | None, kind: Kind) -> bool:
    """An error may come in another stage from a graph alone, but a wrong result is no error."""
    return failure is not None and (failure.kind == "accuracy") == (kind == "accuracy")


def _for_tracing(fault: Fault) -> Iterator[Remedy]:
    if fault.compiler == "export":
        yield remedies.OTHER_EXPORT
        return
    if fault.kind == "compile" and fault.fullgraph:
        yield remedies.GRAPH_BREAKS
    if fault.spot.call > 1:
        yield remedies.STATIC_SHAPES
    yield remedies.without_compile(fault.spot.place)


def _last_resorts(fault: Fault, repro: Case | None) -> Iterator[Remedy]:
    """A package has no eager mode to fall back on."""
    if fault.compiler == "aoti":
        return
    graph = repro.graph if repro else None
    if graph and any(tensor.symbols for tensor in graph.inputs().values()):
        yield remedies.STATIC_SHAPES
    lines = (
        [node.source for node in walk(graph.nodes) if fault.stacks.get(node.source)]
        if graph
        else []
    )
    if place := shared_place(fault.stacks[line] for line in lines):
        yield remedies.without_function(place, fault.fullgraph)
    code = (line.partition(": ")[2] for line in [*lines, *fault.stacks])
    if line := next(filter(None, code), ""):
        yield remedies.without_graphs(fault.spot.place, line)
    yield remedies.without_compile(fault.root or fault.spot.place)
