"""Questions about a case that change nothing: does it fail, on which inputs, and where first?"""

from __future__ import annotations

import os
import runpy
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .._case.case import ARCHIVE, Case
from .._case.failure import Failure
from .._case.graph import Graph, Node, results
from .._case.job import Build
from .._errors import InputError, MinifierError
from .._input.open import Source, open_source
from .._output.folder import REPRO
from .._queries.runner import Answer, Lab
from .._search import edits, guesses


def get_args(
    case: str | os.PathLike[str], *, imports: Iterable[str] = ()
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword inputs of a `.pt2`, a launcher that torch wrote, or a folder.

    Like loading any `.pt2`, this can run code from the case.
    """
    from .._torch import loading

    with open_source(case, imports=imports) as source, loading.left_as_found():
        loading.import_modules(source.case.setup)
        if source.case.graph is None:
            inputs = loading.load(source.files[ARCHIVE]).example_inputs
        else:
            assert source.path is not None
            inputs = runpy.run_path(str(source.path / REPRO))["export"]().example_inputs
    return tuple(inputs[0]), dict(inputs[1])


def checked(answer: Answer) -> Failure | None:
    """The failure in the answer for a case that the user gave."""
    if answer.invalid:
        what = "in eager too" if answer.stage == "eager" else "before it is compiled"
        raise InputError(f"the program fails {what}: {answer.invalid}")
    return answer.failure


def run_case(source: Source, lab: Lab) -> Failure | None:
    """How a case fails on a stock build. A folder's `repro.py` is run as it now stands."""
    if source.saved and source.path and source.saved.case.setup == source.case.setup:
        failure = checked(lab.run_script(source.path / REPRO, source.case, lab.limits))
        return None if failure and failure.kind == "accuracy" and not lab.accuracy else failure
    lab.call("check", source.case)
    return checked(lab.ask(source.case, "stock"))


@dataclass
class Divergence:
    node: str
    op: str
    source: str
    message: str
    position: int
    operators: int
    fused: bool  # it is right when every value is stored, so the fault needs a fusion or a pattern


def find_divergence(source: Source, lab: Lab) -> Divergence | Failure | None:
    """The first node at which compiled and eager values part, or a failure that leaves none."""
    loaded = lab.load(source.case)
    graph = lab.record(source.case.with_graph(loaded)) if isinstance(loaded, Graph) else None
    build: Build = "light" if source.case.setup.target == "aoti" and lab.forks else "stock"
    failure = checked(lab.ask(source.case, build))
    if failure is None and build == "light":
        failure = checked(lab.ask(source.case, build := "stock"))
    if failure is None or failure.kind != "accuracy":
        return failure
    if graph is None:
        raise MinifierError(f"cannot take this program apart: {loaded}")
    nodes = graph.nodes

    def found(node: Node, message: str, fused: bool) -> Divergence:
        position = nodes.index(node) + 1
        return Divergence(node.name, node.op, node.source, message, position, len(nodes), fused)

    names = [name for name in results(nodes) if graph.tensor(name)]
    case = source.case.with_graph(graph)
    # A value that is changed in place later is seen only as it ends up.
    if not any(node.mutates for node in nodes):
        for name, message in guesses.wrong_values(lab, case, build, names).items():
            return found(next(n for n in nodes if name in n.results), message, fused=False)

    messages = {len(nodes): failure.message}

    def start_fails(length: int) -> bool:
        start = edits.keep(graph, {node.name for node in nodes[:length]})
        seen = lab.ask(Case(case.setup, start), build).failure if start.outputs else None
        messages[length] = seen.message if seen else ""
        return seen is not None and seen.kind == "accuracy"

    length = bisect_left(range(len(nodes)), True, lo=1, key=start_fails)
    fused = not any(node.mutates for node in nodes)
    return found(nodes[length - 1], messages[length].split(" ", 2)[-1], fused)
