"""The `inductor-trace` command. Only `replay` imports torch."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from .._common._version import __version__
from .._folder import TraceError
from .._views import words
from . import compare, make, read

app = typer.Typer(
    help="See what the PyTorch 2 compiler did to your model, and what it costs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_interspersed_args": False})(make.run)
app.command("import")(make.import_)
for _command in (read.show, read.report, compare.diff, compare.check, compare.replay):
    app.command()(_command)
app.command()(read.pack)
app.command()(read.timeline)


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


def main() -> None:
    try:
        app(prog_name="inductor-trace")
    except TraceError as error:
        print(f"error: {words.plain(str(error))}", file=sys.stderr)
        sys.exit(2)
