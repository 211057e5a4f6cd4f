"""Questions about a case that change nothing: does it fail, on which inputs, and where first?"""

from __future__ import annotations

import os
import runpy
import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._case.case import ARCHIVE
from .._case.failure import Failure, Unsure
from .._case.formats import Saved
from .._case.graph import Graph, Node, results
from .._case.job import Build
from .._case.script import DATA
from .._errors import MinifierError
from .._input.open import Source, open_source
from .._output.folder import REPRO, write_case
from .._queries.answer import Answer
from .._queries.runner import QueryRunner
from .._search import edits, guesses


def get_args(
    case: str | os.PathLike[str], *, imports: Iterable[str] = ()
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword inputs of a `.pt2`, a launcher that torch wrote, or a folder.

    Like loading any `.pt2`, this can run code from the case.
    """
    from .._torch import loading

    with open_source(case, imports=imports) as source, loading.restoring_state():
        loading.import_modules(source.case.setup)
        if source.case.graph is None:
            inputs = loading.load(source.files[ARCHIVE]).example_inputs
        else:
            with _script(source) as script:
                inputs = runpy.run_path(str(script))["export"]().example_inputs
    return tuple(inputs[0]), dict(inputs[1])


@contextmanager
def _script(source: Source) -> Iterator[Path]:
    """The folder's own `repro.py`, or a new one if a file that it imports has another path now."""
    assert source.path is not None and source.saved is not None
    if source.saved.case.setup.import_files.items() <= source.case.setup.import_files.items():
        yield source.path / REPRO
        return
    with tempfile.TemporaryDirectory(prefix="aoti-minifier-") as folder:
        write_case(Path(folder), Saved(case=source.case), source.path / DATA)
        yield Path(folder, REPRO)


def run_case(source: Source, runner: QueryRunner) -> Answer:
    """How a case fails on a standard build. A folder's `repro.py` is run as it now stands."""
    if source.saved and source.path and source.saved.case.setup == source.case.setup:
        answer = runner.run_script(source.path / REPRO, source.case, runner.limits)
        compared = answer.require_valid().unsure or answer.mismatches
        return Answer() if compared and not runner.accuracy else answer
    runner.check(source.case)
    return runner.ask(source.case, Build.STANDARD).require_valid()


@dataclass
class Divergence:
    node: str
    op: str
    source: str
    message: str
    position: int
    operators: int
    fused: bool  # it is correct if every value is stored, so the fault needs a fusion or a pattern


def find_divergence(source: Source, runner: QueryRunner) -> Divergence | Failure | Unsure | None:
    """The first node at which compiled and eager values diverge, or why there is none."""
    loaded = runner.load(source.case)
    graph = runner.record(source.case.with_graph(loaded)) if isinstance(loaded, Graph) else None
    build = runner.fastest_build(source.case)
    answer = runner.ask(source.case, build).require_valid()
    if answer.failure is None and build == Build.FAST:
        answer = runner.ask(source.case, build := Build.STANDARD).require_valid()
    if answer.failure is None or answer.failure.kind != "accuracy":
        return answer.failure or answer.unsure
    if graph is None:
        raise MinifierError(f"cannot convert this program to a graph: {loaded}")
    nodes = graph.nodes

    def found(node: Node, message: str, fused: bool) -> Divergence:
        position = nodes.index(node) + 1
        return Divergence(node.name, node.op, node.source, message, position, len(nodes), fused)

    names = [name for name in results(nodes) if graph.tensor(name)]
    case = source.case.with_graph(graph)
    # A value that is changed in place later is seen only as it ends up.
    if not any(node.mutates for node in nodes):
        for name, message in guesses.wrong_values(runner, case, build, names).items():
            return found(next(n for n in nodes if name in n.results), message, fused=False)

    answers = {len(nodes): answer}

    def prefix_is_wrong(length: int) -> bool:
        prefix = edits.keep(graph, {node.name for node in nodes[:length]})
        answers[length] = runner.ask(case.with_graph(prefix), build) if prefix.outputs else Answer()
        return bool(answers[length].mismatches)

    length = bisect_left(range(len(nodes)), True, lo=1, key=prefix_is_wrong)
    fused = not any(node.mutates for node in nodes)
    return found(nodes[length - 1], _how_it_differs(answers[length]), fused)


def _how_it_differs(answer: Answer) -> str:
    """The message of the first mismatch that has the failure's own cause."""
    assert answer.failure is not None
    mismatch = next(m for m in answer.mismatches if m.cause == answer.failure.signature)
    if mismatch.index is None:
        return "gives another number of outputs than in eager"
    return mismatch.message + (", in the second call" if mismatch.call else "")
