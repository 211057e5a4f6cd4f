"""The `inductor-trace` command. It never imports torch; only the traced program does."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from . import _folder
from ._common._version import __version__
from ._folder import TraceError
from ._launch import start_trace
from ._load import load
from ._model import Call, Graph, Trace
from ._run import check_program, exit_like, run_traced
from ._views import words
from ._views.as_json import as_json, call_json
from ._views.files import write_views
from ._views.terminal import Terminal

app = typer.Typer(
    help="See what the PyTorch 2 compiler did to your model, and what it costs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A trace folder.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"inductor-trace {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="All after SCRIPT goes to the script."),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="A new or empty folder.")
    ],
    module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Time every kernel call.")] = False,
    cprofile: Annotated[
        bool, typer.Option("--cprofile", help="Keep a cProfile of each compile.")
    ] = False,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Leave out any of: {', '.join(_folder.ARTIFACTS)}."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier trace.")] = False,
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Print no summary.")] = False,
) -> None:
    """Trace an unmodified program, and the processes that it starts.

    The program's output and exit code stay as they are. The summary goes to standard error.
    """
    options = _folder.make_options(profile, cprofile, skip or ())
    check_program(program[0], module)
    arguments = ["-m", *program] if module else program
    folder = output.resolve()
    start_trace(folder, arguments, options, force)
    exit_code = run_traced(folder, arguments)
    try:
        _folder.record_exit(folder, exit_code)
        _tell(write_views(folder))
        if not quiet:
            Terminal(load(folder), output, stderr=True).summary()
    except Exception as error:
        _tell([f"the report could not be written: {error}"])
    exit_like(exit_code)


@app.command()
def show(
    folder: Folder,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    line: Annotated[
        str | None, typer.Option(metavar="FILE:LINE", help="Show the calls that this line causes.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show the calls of kernels named like this.")
    ] = None,
) -> None:
    """Print a one-screen summary of a trace, or a closer look at a line or a kernel."""
    trace = load(folder)
    if line is None and kernel is None:
        if json:
            _print_json(as_json(trace))
        else:
            Terminal(trace, folder).summary()
        return
    calls = _select(trace, line, kernel)
    if json:
        listed = [{"graph": graph.id, **call_json(call)} for graph, call in calls]
        _print_json({"format": trace.format, "calls": listed})
    else:
        Terminal(trace, folder).calls(" ".join(filter(None, (line, kernel))), calls)


@app.command()
def report(folder: Folder) -> None:
    """Lay out the diagrams and write report.html, as `run` does when the program ends."""
    try:
        _tell(write_views(folder, everything=True))
    except OSError as error:
        raise TraceError(f"cannot write to {folder}: {error.strerror or error}") from error
    print((folder / _folder.REPORT).resolve())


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


def _print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(_folder.encode(value), indent=1) + b"\n")
    sys.stdout.buffer.flush()


def _tell(notes: list[str]) -> None:
    for note in notes:
        print(f"inductor-trace: {note}", file=sys.stderr)


def main() -> None:
    try:
        app(prog_name="inductor-trace")
    except TraceError as error:
        print(f"error: {words.plain(str(error))}", file=sys.stderr)
        sys.exit(2)
