"""The `aot-utils` command. Only the processes that run the checks import torch."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn

from ._checking.api import TIMEOUT
from ._checking.loading import handle_of
from ._checking.plan import DTYPES, MODES, SAMPLES, Plan, names
from ._checking.results import BackendLoadError, Report
from ._checking.runner import Runner
from ._common.cli import Force, Json, Words, new_app, refusing
from ._common.files import write_atomic
from ._common.text import plain
from ._reporting import as_json, folder, gate, terminal
from ._reporting.scorecard import joined, page

app = new_app("aot-utils", "Write a torch.compile backend, and check it against eager.")
_SECONDS_BETWEEN_LINES = 30


@app.command()
def check(
    backend: Annotated[
        str,
        typer.Argument(metavar="BACKEND", help="A registered name, module:attr or file.py:attr."),
    ],
    ops: Annotated[bool, typer.Option("--ops", help="Check each operator of OpInfo.")] = False,
    models: Annotated[bool, typer.Option("--models", help="Check small models.")] = False,
    dtypes: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="For --ops: such as float16,int64, or all."),
    ] = None,
    modes: Annotated[
        str, typer.Option(metavar="NAMES", help=f"For --ops: some of {', '.join(MODES)}.")
    ] = "all",
    samples: Annotated[int, typer.Option(metavar="N", help="For each operator.")] = SAMPLES,
    device: Annotated[str, typer.Option(metavar="DEVICE", help="Where the tensors are.")] = "cpu",
    k: Words = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each program.")] = TIMEOUT,
    jobs: Annotated[int, typer.Option("-j", "--jobs", metavar="N", help="Processes.")] = 1,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="Save the results here, or resume."),
    ] = None,
    force: Force = False,
    against: Annotated[
        Path | None, typer.Option(metavar="BASELINE.json", help="Fail only on what got worse.")
    ] = None,
    json: Json = False,
) -> None:
    """Compare a backend with eager. Exits with 1 if a check fails, or it computes none.

    Without --ops or --models, it checks the backend's contract with PyTorch.
    """
    with refusing(BackendLoadError, ValueError):
        plan = Plan(device, k, ops, models, names(dtypes, DTYPES), names(modes, MODES), samples)
        baseline = as_json.read(against) if against else None
        report = _run(backend, plan, timeout, jobs, output, force, baseline)
        comparison = gate.compare(baseline, report) if baseline else None
        if json:
            print(as_json.dumps(report, **({"against": asdict(comparison)} if comparison else {})))
        else:
            terminal.show(report, comparison, output)
    if output:
        print(plain(f"Wrote {output / folder.RESULTS} and {output / folder.PAGE}"), file=sys.stderr)
    raise typer.Exit(int(bool(comparison.worse) if comparison else not report.ok))


@app.command()
def scorecard(
    results: Annotated[
        list[Path], typer.Argument(metavar="RESULTS.json...", help="From check's --json or -o.")
    ],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="PAGE.html")],
    force: Force = False,
) -> None:
    """Write one page with the results of several runs side by side."""
    with refusing(ValueError):
        if output.exists() and not force:
            raise ValueError(f"{output} exists; --force replaces it")
        files = (path / folder.RESULTS if path.is_dir() else path for path in results)
        write_atomic(output, page(joined(list(map(as_json.read, files)))))


def _run(
    backend: str,
    plan: Plan,
    timeout: float,
    jobs: int,
    output: Path | None,
    force: bool,
    baseline: Report | None,
) -> Report:
    with ExitStack() as stack:
        runner = stack.enter_context(closing(Runner(handle_of(backend), plan, timeout, jobs)))
        tasks = runner.selected()
        if baseline:
            gate.check_comparable(baseline, plan.device, {task.name for task in tasks})
        saved = None
        if output:
            settings = {"backend": backend, "sources": runner.sources(), **asdict(plan)}
            saved = stack.enter_context(folder.opened(output, settings, force))
        done = dict(saved.done if saved else {})
        if done:
            print(f"Resuming after {len(done)} of {len(tasks)} checks.", file=sys.stderr)
        advance = stack.enter_context(_progress(len(tasks)))
        left = [task for task in tasks if task.name not in done]
        for found in stack.enter_context(closing(runner.run_all(left))):
            done[found.name] = found
            if saved:
                saved.note(found)
            advance(len(done), sum(check.failed for check in done.values()))
        report = Report(backend, plan.device, tuple(done[task.name] for task in tasks))
        if saved:
            saved.finish(report)
    return report


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    errors, last = Console(stderr=True), time.monotonic()
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Checking", total=total)

        def advance(done: int, failed: int) -> None:
            nonlocal last
            bar.update(task, completed=done, description=f"Checking, {failed} failed")
            if bar.disable and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                print(f"Checked {done} of {total}; {failed} failed.", file=sys.stderr, flush=True)

        yield advance


def main() -> None:
    app(prog_name="aot-utils")
