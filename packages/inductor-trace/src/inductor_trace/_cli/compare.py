"""The commands that compare. Each exits with 1 for a difference, and with 2 for bad input."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from .._analysis.check import Limits, violations
from .._analysis.diff.model import Diff, Thresholds
from .._analysis.diff.side import Side
from .._analysis.diff.traces import compare
from .._common.cli import Configs, Force, Imports, Json
from .._common.text import counted
from .._format.archive import opened
from .._format.layout import FORMAT
from .._format.load import load
from .._format.storage import TraceError, printable
from .._replay.replay import find_graph
from .._replay.replay import replay as replay_graph
from .._views.diff import DiffScreen, render_diff
from .._views.files import write_views
from .common import Folder, print_json, print_notes, refuse_to_replace, write_file

Threshold = Annotated[
    float | None,
    typer.Option(metavar="PERCENT", min=0, help="Report a graph whose time changes by more."),
]
StepThreshold = Annotated[
    float | None, typer.Option(metavar="PERCENT", min=0, help="The same for the median step.")
]
CompileThreshold = Annotated[
    float | None, typer.Option(metavar="PERCENT", min=0, help="The same for compile time.")
]
MemoryThreshold = Annotated[
    float | None, typer.Option(metavar="PERCENT", min=0, help="The same for the peak of memory.")
]
Limit = Annotated[int | None, typer.Option(metavar="N", min=0, help="The maximum on any rank.")]


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="The earlier trace.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later trace.")],
    time_threshold: Threshold = None,
    step_threshold: StepThreshold = None,
    compile_threshold: CompileThreshold = None,
    memory_threshold: MemoryThreshold = None,
    json: Json = False,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Also write an HTML page.")
    ] = None,
    force: Force = False,
) -> None:
    """Show what changed between two traces. Exits with 1 if anything did, or one is incomplete."""
    if output:
        refuse_to_replace(output, force)
    thresholds = Thresholds(
        time_threshold=time_threshold,
        step_threshold=step_threshold,
        compile_threshold=compile_threshold,
        memory_threshold=memory_threshold,
    )
    with opened(before) as one, opened(after) as other:
        found = compare(Side(load(one), one), Side(load(other), other), thresholds)
    if output:
        write_file(output, render_diff(found, str(before), str(after)))
    if json:
        print_json({"format": FORMAT, **_as_json(found)})
    else:
        DiffScreen().show(found)
    raise typer.Exit(int(bool(found.changes) or found.is_partial))


def check(
    folder: Folder,
    max_graph_breaks: Limit = None,
    max_recompiles: Limit = None,
    max_kernels: Limit = None,
    max_memory_mb: Annotated[
        float | None, typer.Option(metavar="MB", min=0, help="The highest peak on any rank.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="BASELINE", help="Fail on new breaks or recompiles, or more kernels."),
    ] = None,
    time_threshold: Threshold = None,
    step_threshold: StepThreshold = None,
    compile_threshold: CompileThreshold = None,
    memory_threshold: MemoryThreshold = None,
    json: Json = False,
) -> None:
    """Exit with 1 if a trace exceeds a limit, is worse than a baseline, or has a failed compile."""
    limits = Limits(
        max_graph_breaks=max_graph_breaks,
        max_recompiles=max_recompiles,
        max_kernels=max_kernels,
        max_memory_mb=max_memory_mb,
        against=against,
        time_threshold=time_threshold,
        step_threshold=step_threshold,
        compile_threshold=compile_threshold,
        memory_threshold=memory_threshold,
    )
    noisy: list[str] = []
    found = violations(folder, limits, noisy.append)
    if json:
        print_json({"format": FORMAT, "passed": not found, "violations": found, "noisy": noisy})
    elif found or noisy:
        print(printable("\n".join([*map(str, found), *(f"Not judged: {n}" for n in noisy)])))
    else:
        print("Passed." if limits != Limits() else "No compile failed. No limit was given.")
    raise typer.Exit(int(bool(found)))


def replay(
    folder: Folder,
    graph: Annotated[str, typer.Argument(metavar="GRAPH", help="Its id, or a unique part of it.")],
    config: Configs = None,
    modules: Imports = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Also run a trace that was imported from a log.")
    ] = False,
    json: Json = False,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Keep the replay's own trace here."),
    ] = None,
    force: Force = False,
) -> None:
    """Compile one graph again, without its program, and compare.

    This RUNS CODE from the trace: replay only what you would run as a script.
    Exits with 1 if the stored settings no longer give the stored kernels.
    """
    with opened(folder) as root, tempfile.TemporaryDirectory() as temporary:
        trace = load(root)
        found = find_graph(trace, graph)
        if trace.imported and not trust:
            raise TraceError("this trace was imported, and replay runs code from it; add --trust")
        if output and output.resolve() == root.resolve():
            raise TraceError("-o must be a different folder from the trace that is replayed")
        target = output or Path(temporary)
        same, changed = replay_graph(trace, root, found, config or (), modules or (), target, force)
    if output:
        print_notes(write_views(output, everything=True))
    if json:
        with_config = changed and _as_json(changed)
        print_json({"format": FORMAT, "graph": found.id, **_as_json(same), "config": with_config})
    else:
        calls = counted(len(found.calls), "kernel call")
        shown = msgspec.structs.replace(same, times=()) if changed else same
        DiffScreen().show(shown, f"{found.id} compiled again to the same {calls}.")
        if changed:
            print()
            DiffScreen().show(changed, "The graph already had these settings.")
    raise typer.Exit(int(bool(same.changes)))


def _as_json(found: Diff) -> dict[str, Any]:
    return {"changed": bool(found.changes), **msgspec.structs.asdict(found)}
