"""The commands that make a trace."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from .._common.cli import Force
from .._common.programs import check_program, exit_like, run_program
from .._format import layout
from .._format.folder import make_options, record_exit
from .._format.load import load
from .._importing.importer import MAX_RECORD_MB, import_logs
from .._recording.launch import child_variables, number_in_environment, started_trace
from .._views.files import write_views
from .._views.terminal import Terminal
from .common import print_notes

Output = Annotated[
    Path, typer.Option("-o", "--output", metavar="DIR", help="A new or empty folder.")
]
Program = Annotated[
    list[str],
    typer.Argument(metavar="SCRIPT [ARGS]...", help="Arguments after SCRIPT go to the script."),
]
Module = Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")]
Quiet = Annotated[bool, typer.Option("-q", "--quiet", help="Print no summary.")]


def run(
    program: Program,
    output: Output,
    module: Module = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time the whole run, its steps and every kernel call.")
    ] = False,
    memory: Annotated[
        bool, typer.Option("--memory", help="Find the peak of memory, and the lines that hold it.")
    ] = False,
    cprofile: Annotated[
        bool, typer.Option("--cprofile", help="Keep a cProfile of each compile.")
    ] = False,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Leave out any of: {', '.join(layout.ARTIFACTS)}."),
    ] = None,
    save_inputs: Annotated[
        bool, typer.Option("--save-inputs", help="Keep input tensors and weights, for replay.")
    ] = False,
    force: Force = False,
    quiet: Quiet = False,
) -> None:
    """Trace an unmodified program, and the processes that it starts.

    The program's output and exit code stay as they are. The summary goes to standard error.
    """
    options = make_options(profile, cprofile, skip or (), save_inputs, memory)
    check_program(program[0], module)
    arguments = ["-m", *program] if module else program
    folder = output.resolve()
    with started_trace(folder, arguments, options, force):
        exit_code = run_program(arguments, child_variables(folder))
        try:
            # The last rank of a job to end writes the report. So does any rank that fails.
            ended = record_exit(folder, exit_code)
            if exit_code or ended >= (number_in_environment("LOCAL_WORLD_SIZE") or 1):
                print_notes(write_views(folder))
                if not quiet:
                    Terminal(load(folder), folder, output, stderr=True).summary()
        except Exception as error:
            print_notes([f"the report could not be written: {error}"])
    exit_like(exit_code)


def import_(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG_OR_FOLDER...", help="Plain or gzipped.")
    ],
    output: Output,
    max_record_mb: Annotated[
        float, typer.Option(min=0.001, max=1e5, help="Refuse a log with a larger record.")
    ] = MAX_RECORD_MB,
    force: Force = False,
    quiet: Quiet = False,
) -> None:
    """Turn TORCH_TRACE logs into a trace. Nothing in them is run."""
    print_notes(import_logs(logs, output, force, max_record_mb))
    print_notes(write_views(output))
    if not quiet:
        Terminal(load(output), output, output).summary()
