"""The `aoti-minifier` command. It never imports torch; its children do."""

from __future__ import annotations

import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from ._case.environment import environment_fault
from ._case.failure import Failure, Unsure
from ._case.formats import FORMAT
from ._commands.diagnose import MAX_CALLS
from ._commands.diagnose import diagnose as diagnose_program
from ._commands.inspect import Divergence, find_divergence, run_case
from ._commands.minify import minify as minify_case
from ._commands.watch import watch_program
from ._commands.workaround import find_workarounds, original_path, workaround_summary
from ._common.cli import BAD_INPUT, Configs, Force, Imports, Json, new_app, refusing
from ._common.files import write_atomic
from ._common.programs import check_program, exit_like
from ._errors import InputError, MinifierError
from ._input.open import Source, open_source
from ._input.settings import parse_settings
from ._output.diagnosis import diagnosis_lines
from ._output.folder import WORKAROUNDS
from ._output.progress import Progress
from ._output.summary import effort, result_summary, unsure_lines
from ._queries import remote
from ._queries.runner import TIMEOUT, QueryRunner

INTERNAL_ERROR, INTERRUPTED = 5, 130
EXIT_CODES = {
    "minified": 0,
    "no_failure": 1,
    "inconclusive": BAD_INPUT,
    "budget_spent": 3,
    "unrepeatable": 4,
}

app = new_app("aoti-minifier", "From a compiler bug to a small repro and a workaround.")


class ExportMode(StrEnum):
    python = "python"
    dynamo = "dynamo"


CaseArgument = Annotated[
    Path,
    typer.Argument(
        metavar="CASE",
        help="A .pt2 from torch.export.save, a minifier_launcher.py, or a saved folder. "
        "Loading it can run code.",
    ),
]
Out = Annotated[
    Path, typer.Option("-o", "--output", "--out", metavar="DIR", help="The output folder.")
]
TargetOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="aoti (the default), or a backend of torch.compile: its name or file.py:attribute.",
    ),
]
CheckStr = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Count only failures whose text contains this.")
]
Accuracy = Annotated[bool, typer.Option(help="Compare the results with eager.")]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="The time limit for one compile, load or run.")
]
Memory = Annotated[
    float | None,
    typer.Option(
        "--memory", metavar="GIB", help="The memory limit for one query. The default is 80% of all."
    ),
]


Program = Annotated[
    list[str],
    typer.Argument(metavar="SCRIPT [ARGS]...", help="Arguments after SCRIPT go to the script."),
]
Module = Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")]
Budget = Annotated[float | None, typer.Option(metavar="SECONDS", help="Stop after this long.")]


@app.command(context_settings={"allow_interspersed_args": False})
def diagnose(
    program: Program,
    out: Out,
    module: Module = False,
    budget: Budget = None,
    max_calls: Annotated[
        int, typer.Option(metavar="N", help="Stop the program once a graph has had N calls.")
    ] = MAX_CALLS,
    timeout: Timeout = TIMEOUT,
    force: Force = False,
) -> None:
    """Check a program against eager, and find a repro and a workaround for each compiler bug.

    The program runs several times. Run the command again to resume after a stop.

    Exit codes: 0 no finding, 1 a finding, 2 bad input or could not check, 5 an internal error.
    """
    command = _python_arguments(program, module)
    found = diagnose_program(
        command, out, budget=budget, max_calls=max_calls, timeout=timeout, force=force
    )
    print("\n".join(diagnosis_lines(found, out)))
    if found.machine_fault:
        raise InputError(found.machine_fault)
    raise typer.Exit(1 if found.findings else 0 if found.passed else BAD_INPUT)


@app.command()
def minify(
    case: CaseArgument,
    out: Out,
    config: Configs = None,
    imports: Imports = None,
    target: TargetOption = None,
    backward: Annotated[
        bool, typer.Option("--backward", help="Also run the backward, and compare gradients.")
    ] = False,
    check_str: CheckStr = None,
    accuracy: Accuracy = True,
    force: Force = False,
    json: Json = False,
    budget: Budget = None,
    timeout: Timeout = TIMEOUT,
    memory: Memory = None,
    jobs: Annotated[
        int | None,
        typer.Option("-j", "--jobs", metavar="N", help="How many queries run in parallel."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run queries on a Dask cluster.")
    ] = None,
    save_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where temporary tensors and builds go.")
    ] = None,
    save_intermediates: Annotated[
        bool, typer.Option(help="Store all eager values, or compute them as needed.")
    ] = True,
    tries: Annotated[
        int, typer.Option(metavar="N", help="How often each candidate runs, for a flaky failure.")
    ] = 1,
    max_granularity: Annotated[
        int | None, typer.Option(metavar="N", help="The most operators that one step removes.")
    ] = None,
    skip_sanity: Annotated[
        bool,
        typer.Option("--skip-sanity", help="Try quarters before the whole program."),
    ] = False,
    export_mode: Annotated[
        ExportMode, typer.Option(help="How candidates are exported.")
    ] = ExportMode.python,
    skip_export_error: Annotated[
        bool, typer.Option(help="Skip candidates that do not export.")
    ] = True,
) -> None:
    """Shrink a failing program to the operators at fault. Run it again to resume after a stop.

    Exit codes: 0 minified, 1 no failure, 2 bad input or could not check, 3 budget spent, 4 the
    failure does not repeat, 5 an internal error.
    """
    with ExitStack() as stack:
        executor, threads = (
            stack.enter_context(remote.dask_cluster(scheduler)) if scheduler else (None, 1)
        )
        result = minify_case(
            case,
            out,
            parse_settings(config or (), imports or ()),
            target=target,
            backward=backward,
            imports=imports or (),
            check_str=check_str,
            accuracy=accuracy,
            budget=budget,
            timeout=timeout,
            memory_gb=memory,
            jobs=threads if jobs is None else jobs,
            executor=executor,
            tries=tries,
            max_granularity=max_granularity,
            skip_sanity=skip_sanity,
            export_mode=export_mode.value,  # type: ignore[arg-type]
            skip_export_error=skip_export_error,
            save_dir=save_dir,
            save_intermediates=save_intermediates,
            force=force,
        )
    print(_json(result) if json else "\n".join(result_summary(result, out)))
    raise typer.Exit(EXIT_CODES[result.status])


@contextmanager
def _opened(
    case: Path,
    config: list[str] | None,
    imports: list[str] | None,
    target: str | None = None,
    timeout: float = TIMEOUT,
    memory: float | None = None,
    *,
    accuracy: bool = True,
    progress: Progress | None = None,
) -> Iterator[tuple[Source, QueryRunner]]:
    settings = parse_settings(config or (), imports or ())
    started = time.monotonic()
    progress = progress or Progress(shown=True)
    with (
        open_source(case, settings=settings, imports=imports or (), target=target) as source,
        QueryRunner(source, accuracy=accuracy, timeout=timeout, memory_gb=memory) as runner,
        progress.live(lambda: effort(runner.queries, time.monotonic() - started)),
    ):
        yield source, runner


@app.command()
def run(
    case: CaseArgument,
    config: Configs = None,
    imports: Imports = None,
    target: TargetOption = None,
    check_str: CheckStr = None,
    accuracy: Accuracy = True,
    invert: Annotated[
        bool, typer.Option("--invert", help="Exit with 0 if it fails, and with 1 if not.")
    ] = False,
    timeout: Timeout = TIMEOUT,
    memory: Memory = None,
    json: Json = False,
) -> None:
    """Say whether and how a case fails on a standard build. Exits with 1 if it does."""
    opened = _opened(case, config, imports, target, timeout, memory, accuracy=accuracy)
    with opened as (source, runner):
        answer = run_case(source, runner)
    failure, unsure = answer.failure, answer.unsure
    wanted = check_str or source.check_str
    fails = failure is not None and (wanted is None or failure.contains(wanted))
    if json:
        print(_json({"format": FORMAT, "fails": fails, "failure": failure, "unsure": unsure}))
    elif unsure:
        print("\n".join(unsure_lines(unsure)))
    elif failure is None:
        print("The program does not fail.")
    else:
        print(failure if fails else f"It fails, but not with {wanted!r}: {failure}")
    raise typer.Exit(BAD_INPUT if unsure and not unsure.explained else int(fails != invert))


@app.command("get-args")
def get_args(case: CaseArgument, imports: Imports = None, json: Json = False) -> None:
    """List the inputs of a case. In code, aoti_minifier.get_args(CASE) loads them."""
    with _opened(case, None, imports) as (source, runner):
        inputs = runner.inputs(source.case)
    if json:
        print(_json({"format": FORMAT, "inputs": inputs}))
        return
    for item in inputs:
        if item.value is not None:
            print(f"{item.name} = {item.value}")
        else:
            dynamic = f", dynamic dimensions {item.dynamic}" if item.dynamic else ""
            layout = f"{item.shape} on {item.device}, stride {item.stride}"
            print(f"{item.name}: {item.dtype} {layout}{dynamic}")


@app.command()
def analyze(
    case: CaseArgument,
    config: Configs = None,
    imports: Imports = None,
    target: TargetOption = None,
    timeout: Timeout = TIMEOUT,
    memory: Memory = None,
    json: Json = False,
) -> None:
    """Show the first node at which compiled and eager values diverge. Exits with 1 if none does."""
    with _opened(case, config, imports, target, timeout, memory) as (source, runner):
        found = find_divergence(source, runner)
    first = found if isinstance(found, Divergence) else None
    unsure = found if isinstance(found, Unsure) else None
    if json:
        failure = found if isinstance(found, Failure) else None
        print(_json({"format": FORMAT, "first": first, "failure": failure, "unsure": unsure}))
    elif unsure:
        print("\n".join(unsure_lines(unsure)))
    elif first:
        print(f"The values diverge at node {first.position} of {first.operators}:")
        print(f"    {first.node} = {first.op}\n    {first.source or 'no source line is known'}")
        print(f"It {first.message}.")
        if first.fused:
            print("It is correct if every value is stored: the fault needs a fusion or a pattern.")
    else:
        print(f"There are no values to compare: {found}" if found else "The values agree.")
    raise typer.Exit(BAD_INPUT if unsure and not unsure.explained else int(not first))


@app.command()
def workaround(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that minify wrote.")],
    model: Annotated[
        Path | None,
        typer.Option(metavar="CASE", help="The original case, if it is no longer where it was."),
    ] = None,
    timeout: Timeout = TIMEOUT,
    memory: Memory = None,
    json: Json = False,
) -> None:
    """Find a setting or a fallback that avoids the fault, and verify it on the original model.

    Exits with 1 if there is none.
    """
    progress = Progress(shown=True)
    with _opened(out, None, None, None, timeout, memory, progress=progress) as (small, runner):
        if small.saved is None or small.saved.search is None or small.saved.failure is None:
            raise InputError(f"{out} holds no result; run `aoti-minifier minify` first")
        with open_source(model or original_path(out, small.saved.search)) as original:
            runner.store.add(original.files)
            whole = replace(original.case, setup=small.saved.search.setup)
            found = find_workarounds(runner, small.saved, whole, progress)
    report = _json({"format": FORMAT, "workarounds": found})
    write_atomic((small.path or out) / WORKAROUNDS, report + "\n")
    print(report if json else "\n".join(workaround_summary(found)))
    raise typer.Exit(0 if any(item.verified for item in found) else 1)


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    program: Program,
    out: Out,
    module: Module = False,
    repro_level: Annotated[
        int,
        typer.Option(
            metavar="N",
            help="1: only a repro. 2: a case to minify. 3: save before compiling, for crashes. "
            "4: also check results and gradients against eager.",
        ),
    ] = 2,
    force: Force = False,
) -> None:
    """Run a program to its end, and save each graph on which a compiler fails.

    The exit code is the program's, or 1 in place of 0 if a result was wrong.
    """
    exit_like(watch_program(_python_arguments(program, module), out, repro_level, force))


def _python_arguments(program: list[str], module: bool) -> list[str]:
    check_program(program[0], module)
    return ["-m", *program] if module else program


def _json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with refusing(InputError):
            app(prog_name="aoti-minifier")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if fault := environment_fault(error):
            print(f"error: {fault}", file=sys.stderr)
            sys.exit(BAD_INPUT)
        details = str(error) if isinstance(error, MinifierError) else traceback.format_exc()
        print(f"error: an internal error of the minifier: {details}", file=sys.stderr)
        sys.exit(INTERNAL_ERROR)
