"""Saves the case when a compile fails in the user's own process."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._case.environment import environment_fault
from .._case.watching import ACCURACY, LEVELS, MINIFY, SAVE_FIRST
from .._errors import InputError
from .._output.folder import next_step, save_numbered

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def compile_and_package(
    exported_program: ExportedProgram,
    *args: Any,
    package_path: Any = None,
    inductor_configs: dict[str, Any] | None = None,
    out: str | os.PathLike[str] = "aoti_minifier_cases",
    repro_level: int = MINIFY,
) -> str:
    """`torch._inductor.aoti_compile_and_package`, which saves the case in `out` if it fails.

    The package is also loaded and run once, on copies of the example inputs. On a failure the
    next command to run is printed, and the original error is raised. `repro_level` is torch's:

    1. only save a repro, and print how to run it;
    2. print how to minify it;
    3. save it before compiling, so that it survives a crash, and remove it if all goes well;
    4. also compare the results with eager, and raise `AssertionError` if they are wrong. A
       difference that is taken for rounding, or that could not be checked, is printed.
    """
    from .._checks.packages import KeptProgram
    from .._torch import package as torch_package

    check_level(repro_level)
    settings = dict(inductor_configs or {})

    def compile_it() -> str:
        configs = dict(settings)  # torch adds to the dictionary that it is given
        path: str = torch_package.original_compile(
            exported_program, *args, package_path=package_path, inductor_configs=configs
        )
        return path

    if not torch_package.is_program(exported_program):
        return compile_it()  # torch says what is wrong with it
    with _saved_on_failure(Path(out), KeptProgram(exported_program, settings).save, repro_level):
        package = compile_it()
        if not torch_package.is_loadable(package, settings):
            if repro_level == ACCURACY:
                _print("could not check the results, since this package cannot be run here")
        elif report := torch_package.run_package(
            exported_program, package, settings, repro_level == ACCURACY
        ):
            if report.kind == "accuracy":
                raise AssertionError(f"the compiled program is wrong: {report.message}")
            verdict = "no fault was found" if report.kind == "explained" else "could not check"
            _print("; ".join([*report.details.splitlines(), f"{verdict}: {report.message}"]))
    return package


def check_level(level: int) -> None:
    if level not in LEVELS:
        raise InputError(f"the repro level is 1, 2, 3 or 4, not {level!r}")


@contextmanager
def _saved_on_failure(out: Path, save: Callable[[Path], None], level: int) -> Iterator[None]:
    """Whatever happens to the saving, the block's own outcome is what the user gets."""
    folder = _save(out, save) if level == SAVE_FIRST else None
    if folder:
        _print(f"if this crashes, continue with: {next_step(folder, level)}")
    try:
        yield
    except Exception as error:
        if fault := environment_fault(error, memory=False):
            _print(f"no case is saved, since {fault}")
        elif saved := folder or _save(out, save):
            _print(f"saved the failing case; continue with: {next_step(saved, level)}")
            folder = None
        raise
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                out.rmdir()


def _save(out: Path, save: Callable[[Path], None]) -> Path | None:
    try:
        return save_numbered(out, "aoti", save)
    except Exception as error:
        _print(f"cannot save the case: {error}")
        return None


def _print(line: str) -> None:
    print(f"aoti-minifier: {line}", file=sys.stderr, flush=True)
