"""Saves the case when a compile fails in the user's own process."""

from __future__ import annotations

import itertools
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._case.case import Case
from .._case.environment import environment_fault
from .._case.formats import Saved
from .._errors import InputError
from .._input.open import open_source
from .._output.folder import REPRO, write_case

if TYPE_CHECKING:
    from torch.export import ExportedProgram

REPRO_ONLY, MINIFY, SAVE_FIRST, ACCURACY = LEVELS = (1, 2, 3, 4)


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
    from .._torch import hooks

    check_level(repro_level)
    settings = dict(inductor_configs or {})

    def compile_it() -> str:
        configs = dict(settings)  # torch adds to the dictionary that it is given
        path: str = hooks.original_compile(
            exported_program, *args, package_path=package_path, inductor_configs=configs
        )
        return path

    def save(folder: Path) -> None:
        with open_source(exported_program, settings=settings) as source:
            store = next(iter(source.files.values())).parent
            write_case(folder, Saved(case=source.case), store)

    if not hooks.is_program(exported_program):
        return compile_it()  # torch says what is wrong with it
    with saved_on_failure(Path(out), "aoti", save, repro_level):
        package = compile_it()
        if not hooks.is_loadable(settings):
            if repro_level == ACCURACY:
                _print("could not check the results, since this package cannot be run here")
        elif report := hooks.run_package(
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
def saved_on_failure(
    out: Path,
    kind: str,
    save: Callable[[Path], None],
    level: int,
    is_fault: Callable[[Exception], bool] = lambda error: True,
) -> Iterator[None]:
    """Whatever happens to the saving, the block's own outcome is what the user gets."""
    folder = _save(out, kind, save) if level == SAVE_FIRST else None
    if folder:
        _print(f"if this crashes, continue with: {_next_step(folder, level)}")
    try:
        yield
    except Exception as error:
        if fault := environment_fault(error, memory=False):
            _print(f"no case is saved, since {fault}")
        elif is_fault(error) and (saved := folder or _save(out, kind, save)):
            print_next_step(saved, level)
            folder = None
        raise
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                out.rmdir()


def _save(out: Path, kind: str, save: Callable[[Path], None]) -> Path | None:
    folder = None
    try:
        out.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (out / f"{kind}-{number}").mkdir()
                folder = (out / f"{kind}-{number}").resolve()
                break
        assert folder is not None
        save(folder)
    except Exception as error:
        _print(f"cannot save the case: {error}")
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder


def save_graph(folder: Path, make: Callable[[Path], Case]) -> None:
    with tempfile.TemporaryDirectory(prefix="aoti-minifier-") as store:
        write_case(folder, Saved(case=make(Path(store))), Path(store))


def print_next_step(folder: Path, level: int) -> None:
    _print(f"saved the failing case; continue with: {_next_step(folder, level)}")


def _next_step(folder: Path, level: int) -> str:
    if level == REPRO_ONLY:
        return shlex.join(["python", str(folder / REPRO)])
    return shlex.join(["aoti-minifier", "minify", str(folder), "-o", f"{folder}-minified"])


def _print(line: str) -> None:
    print(f"aoti-minifier: {line}", file=sys.stderr, flush=True)
