"""The `aot-utils` command. Only the process that runs the checks imports torch."""

from __future__ import annotations

import dataclasses
import json as json_module
import textwrap
from collections import Counter
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from ._checking.api import TIMEOUT, check_backend
from ._checking.catalog import select
from ._checking.results import BackendLoadError, Report, summary
from ._common.cli import Json, Words, new_app, refusing
from ._common.text import plain

app = new_app("aot-utils", "Write a torch.compile backend, and prove it right.")
_COLOURS = {"pass": "green", "warning": "yellow", "refused": "blue", "fell_back": "blue"}


@app.command()
def check(
    backend: Annotated[
        str,
        typer.Argument(metavar="BACKEND", help="A registered name, module:attr or file.py:attr."),
    ],
    device: Annotated[str, typer.Option(metavar="DEVICE", help="Where the tensors are.")] = "cpu",
    k: Words = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each check.")] = TIMEOUT,
    json: Json = False,
) -> None:
    """Compare a backend with eager. Exits with 1 if a check fails, or it computes none."""
    errors = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with (
        refusing(BackendLoadError, ValueError),
        Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar,
    ):
        task = bar.add_task("Checking", total=len(select(k)))
        report = check_backend(
            backend, device=device, k=k, timeout=timeout, progress=lambda _: bar.advance(task)
        )
    if json:
        whole = {
            "format": 1,
            "ok": report.ok,
            "counts": report.counts,
            **dataclasses.asdict(report),
        }
        print(json_module.dumps(whole, indent=1))
    else:
        _show(report)
    raise typer.Exit(0 if report.ok else 1)


def _show(report: Report) -> None:
    """The details first, so that the table is what stays on the screen."""
    console = Console(highlight=False, soft_wrap=True)
    shown: set[str] = set()
    for found in report.checks:
        if found.result == "pass":
            continue
        console.print(Text(_plain(str(found)), _COLOURS.get(found.result, "red")))
        # The checks of one behaviour tend to fail together; -k shows the program of any.
        if found.program and found.failed and found.behaviour not in shown:
            shown.add(found.behaviour)
            console.print(Text(f"\n{textwrap.indent(found.program, '    ')}"))
    if report.counts.keys() != {"pass"}:
        console.print()
    for behaviour in dict.fromkeys(found.behaviour for found in report.checks):
        counts = Counter(found.result for found in report.checks if found.behaviour == behaviour)
        cells = (
            Text(f"{n} {result}", _COLOURS.get(result, "bold red")) for result, n in counts.items()
        )
        console.print(Text(f"{behaviour:16}") + Text(", ").join(cells))
    console.print(Text(_plain(summary(report)), "bold"))


def _plain(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def main() -> None:
    app(prog_name="aot-utils")
