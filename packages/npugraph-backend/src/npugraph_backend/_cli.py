"""The `npugraph-backend` command. Only a command that runs imports torch."""

from __future__ import annotations

import dataclasses
import json as json_module
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ._common.cli import Json, Words, new_app, refusing

app = new_app("npugraph-backend", "Record a model once and replay it, on Ascend NPU, CUDA and CPU.")


@app.command()
def selftest(
    device: Annotated[
        str, typer.Option(metavar="DEVICE", help="cpu, cuda or npu, with an index if need be.")
    ] = "cpu",
    k: Words = None,
    json: Json = False,
) -> None:
    """Check a device's driver against eager PyTorch, and time it. Exits with 1 on a failure."""
    from ._selftest import run

    with refusing(ValueError):
        target, cases = run.usable_device(device), run.select(k)
    console, results = Console(quiet=json, highlight=False, soft_wrap=True), []
    for name in cases:
        results.append(result := run.run_case(name, target))
        mark = ("pass", "green") if result.ok else ("FAIL", "red")
        console.print(Text.assemble(mark, f"  {name}", f"\n{result.detail}" * (not result.ok)))
    failed = sum(not result.ok for result in results)
    timing = None if failed else run.benchmark(target)
    console.print(f"{len(results) - failed} passed, {failed} failed on {target}")
    if timing:
        console.print(Text(str(timing)))
    if json:
        document = {
            "format": 1,
            "device": str(target),
            "ok": not failed,
            "cases": [dataclasses.asdict(result) for result in results],
            "benchmark": timing and dataclasses.asdict(timing),
        }
        print(json_module.dumps(document, indent=1))
    raise typer.Exit(1 if failed else 0)


def main() -> None:
    app(prog_name="npugraph-backend")
