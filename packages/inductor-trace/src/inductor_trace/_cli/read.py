"""The commands that present one trace."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from .._common.cli import Force, Json
from .._format import archive, layout, storage
from .._format.archive import opened
from .._format.gaps import incomplete_note, why_incomplete
from .._format.load import load
from .._format.model import Call, Graph, Trace
from .._format.storage import TraceError
from .._views.as_json import as_json, call_json
from .._views.files import write_views
from .._views.terminal import Terminal
from .._views.timeline import chrome_trace
from .common import Folder, print_json, print_notes, refuse_to_replace, write_file

File = Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write it here.")]


def show(
    folder: Folder,
    json: Json = False,
    line: Annotated[
        str | None, typer.Option(metavar="FILE:LINE", help="Show the calls that this line causes.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show the calls of kernels that match NAME.")
    ] = None,
) -> None:
    """Print a one-screen summary of a trace, or the details of a line or a kernel."""
    with opened(folder) as root:
        trace = load(root)
        if line is None and kernel is None:
            if json:
                print_json(as_json(trace))
            else:
                Terminal(trace, root, folder).summary()
        elif json:
            calls = _select(trace, line, kernel)
            listed = [{"graph": graph.id, **call_json(call)} for graph, call in calls]
            print_json(
                {"format": trace.format, "calls": listed, "incomplete": why_incomplete(trace)}
            )
        else:
            terminal = Terminal(trace, root, folder)
            title = " ".join(filter(None, (line, kernel)))
            terminal.calls(title, _select(terminal.trace, line, kernel))


def report(folder: Folder, output: File = None, force: Force = False) -> None:
    """Lay out the diagrams and write report.html. For an archive, it is written beside it."""
    if output is None and folder.is_file():
        output = folder.with_name(folder.name.removesuffix(".gz").removesuffix(".tar") + ".html")
    if output:
        refuse_to_replace(output, force)
    with opened(folder) as root:
        try:
            print_notes(write_views(root, everything=True))
        except OSError as error:
            raise TraceError(f"cannot write to {folder}: {error.strerror or error}") from error
        if output:
            write_file(output, (root / layout.REPORT).read_bytes())
    print((output or folder / layout.REPORT).resolve())


def pack(folder: Folder, output: File = None, force: Force = False) -> None:
    """Write DIR.tar.gz, which every command reads. It holds copies of your source files."""
    output = output or folder.resolve().with_name(f"{folder.resolve().name}.tar.gz")
    with opened(folder) as root:
        note = incomplete_note(load(root))
        refuse_to_replace(output, force)
        print_notes(filter(None, [archive.pack(root, output), note]))
    print(output.resolve())


def timeline(
    folder: Folder,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="A .json file.")],
    force: Force = False,
) -> None:
    """Write compile phases and kernel times as a Chrome trace, for Perfetto."""
    refuse_to_replace(output, force)
    with opened(folder) as root:
        trace = load(root)
        events = chrome_trace(trace, root)
    if not any(event["ph"] == "X" for event in events["traceEvents"]):
        raise TraceError(f"{folder} has no recorded phases or kernel times")
    write_file(output, storage.encode(events))
    print_notes(filter(None, [incomplete_note(trace)]))
    print(output.resolve())


def _select(trace: Trace, line: str | None, kernel: str | None) -> list[tuple[Graph, Call]]:
    calls = [(graph, call) for graph in trace.graphs for call in graph.calls]
    if line is not None:
        file, _, number = line.rpartition(":")
        if not file or not number.isdecimal():
            raise TraceError(f"--line takes FILE:LINE, such as model.py:12, not {line!r}")
        calls = trace.calls_at(file, int(number))
    if kernel is not None:
        # The summary shortens a long name in the middle; that form is understood too.
        start, _, end = kernel.partition("…")
        exact = [pair for pair in calls if pair[1].kernel == kernel]
        calls = exact or [p for p in calls if start in p[1].kernel and p[1].kernel.endswith(end)]
    return calls
