"""The command that finds out what to run instead."""

from __future__ import annotations

import tokenize
from pathlib import Path
from typing import Annotated

import typer

from .._common.cli import Force, Json, Words
from .._common.programs import check_program
from .._format.storage import TraceError
from .._tuning.race import Settings
from .._tuning.screen import TuningScreen
from .._tuning.tune import BUDGET, tune_script
from .common import print_json
from .make import Module, Output, Program


def tune(
    program: Program,
    output: Output,
    module: Module = False,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="The limit for the whole command.")
    ] = BUDGET,
    candidate: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Python code that changes `model`.")
    ] = None,
    words: Words = None,
    precision: Annotated[
        bool, typer.Option("--precision", help="Also try lower precisions, which change results.")
    ] = False,
    max_memory_mb: Annotated[
        float | None, typer.Option(metavar="MB", help="A candidate with a higher peak loses.")
    ] = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """Race ways to run a script's model, and print the code of the fastest that matches eager.

    The script runs once, in eager mode, and is stopped when it has made enough calls.
    """
    own = {file.stem: _source(file) for file in candidate or ()}
    if len(own) < len(candidate or ()):
        raise TraceError("two candidates have the same file name")
    settings = Settings(budget, own, words, precision, max_memory_mb)
    check_program(program[0], module)
    result = tune_script(["-m", *program] if module else program, settings, output, force)
    if json:
        print_json(result)
    else:
        TuningScreen().show(result, output)


def _source(file: Path) -> str:
    try:
        with tokenize.open(file) as source:
            return source.read().strip()
    except (SyntaxError, UnicodeDecodeError) as error:
        raise TraceError(f"the candidate {file} is not Python: {error}") from None
