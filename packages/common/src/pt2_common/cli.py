"""What the commands have in common: their help, `--version`, shared flags and error line."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ._version import __version__
from .text import plain

BAD_INPUT = 2

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an earlier result.")]
Configs = Annotated[
    list[str] | None, typer.Option("--config", metavar="KEY=VALUE", help="An Inductor setting.")
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="A module or .py file that the program needs."),
]
Words = Annotated[
    str | None,
    typer.Option("-k", metavar="WORDS", help="Only those with one of these in their names."),
]


def new_app(package: str, summary: str) -> typer.Typer:
    app = typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def options(
        version: bool = typer.Option(False, "--version", help="Print the version."),
    ) -> None:
        if version:
            print(package, __version__)
            raise typer.Exit

    app.callback(invoke_without_command=True)(options)
    return app


@contextmanager
def refusing(*bad_input: type[Exception]) -> Iterator[None]:
    """End with one line and exit code 2 on these errors, and on those of the file system."""
    caught: tuple[type[Exception], ...] = (*bad_input, OSError)
    try:
        yield
    except caught as error:
        print("error:", plain(str(error)).strip(), file=sys.stderr)
        sys.exit(BAD_INPUT)
