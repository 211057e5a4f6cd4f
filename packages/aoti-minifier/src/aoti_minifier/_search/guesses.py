"""Guesses at where a fault lies. They only save queries: the oracle checks each one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from .._case.case import Case
from .._case.failure import Failure
from .._case.graph import Graph, results, uses
from .._case.job import Build
from .._common.frames import parse_frames
from .._queries.runner import QueryRunner
from . import edits

# Below this size, halving is as quick as a probe.
WORTH_A_PROBE = 12


def named_by(failure: Failure, origins: Iterable[str], graph: Graph) -> set[str]:
    """The nodes that the failing kernel was made from, or that the error names."""
    names = {
        re.split("[ ,]", frame.code)[0]
        for frame in parse_frames("\n".join([*origins, failure.details]))
        if frame.function == "forward" and re.search(r"repro\d*\.py$", frame.file)
    }
    if found := {n.name for n in graph.nodes if n.name in names or names.intersection(n.results)}:
        return found
    words = re.findall(r"target: (\w+\.\w+)|(?:cpp|triton_\w+?)_fused_(\w+)", failure.details)[:1]
    for op, kernel in words:
        for node in graph.nodes:
            short = node.op.split(".")[1] if "." in node.op else node.op
            if node.op.startswith(f"{op}.") or f"_{short}_" in f"_{kernel}_":
                found.add(node.name)
    return found


def neighbourhoods(graph: Graph, suspects: set[str]) -> Iterator[Graph]:
    """The suspects, then with more and more of what feeds them."""
    for steps in (0, 2, 6) if suspects else ():
        names = edits.ancestors(graph, suspects, steps)
        if len(names) <= len(graph.nodes) / 2 or steps == 0:
            yield edits.keep(graph, names)


def wrong_values(
    runner: QueryRunner, case: Case, build: Build, names: Sequence[str], *, guess: bool = False
) -> dict[str, str]:
    """Make these values outputs. Returns those that then differ from eager, each with a message."""
    assert case.graph is not None
    probe = case.with_graph(replace(case.graph, outputs=tuple(names)))
    mismatches = runner.ask(probe, build, guess=guess).mismatches if names else []
    # A value that is wrong in both calls keeps the message of the first.
    wrong = {
        mismatch.index: mismatch.message
        for mismatch in reversed(mismatches)
        if mismatch.role == "output" and mismatch.index is not None
    }
    return {names[index]: wrong[index] for index in sorted(wrong)}


def first_wrong_segment(runner: QueryRunner, case: Case, build: Build) -> Iterator[Graph]:
    """The operators between the last correct values and the first wrong one, in one query.

    Only values that Inductor would store anyway are looked at, so that its fusions and patterns
    stay as they are: those with several users, and the results of layers with weights.
    """
    graph = case.graph
    assert graph is not None
    if len(graph.nodes) < WORTH_A_PROBE:
        return
    users = Counter(name for node in graph.nodes for name in set(uses(node)))
    weights = {name for name, tensor in graph.inputs().items() if tensor.role == "parameter"}
    probed = [
        name
        for node in graph.nodes
        for name in results([node])
        if graph.tensor(name)
        and (users[name] > 1 or name in graph.outputs or weights.intersection(uses(node)))
    ]
    for name in list(wrong_values(runner, case, build, probed, guess=True))[:1]:
        start = {node.name for node in graph.nodes if name in node.results}
        segment = edits.ancestors(graph, start, stop=probed)
        yield edits.keep(graph, segment)
        yield edits.keep(graph, edits.ancestors(graph, segment, 3))
        yield edits.keep(graph, edits.ancestors(graph, start))
