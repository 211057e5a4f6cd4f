"""Runs an unmodified script, and saves each graph on which Inductor fails."""

from __future__ import annotations

import re
import runpy
import shutil
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from .._case.case import Case, Setup
from .._errors import InputError
from .._input.imports import with_imports
from .._input.settings import inductor_variables, with_settings
from . import capture


def watch_script(script: Path, arguments: list[str], out: Path, level: int, force: bool) -> int:
    """Returns the script's exit code, unless it leaves through `sys.exit` or a signal."""
    capture.check_level(level)
    if not script.is_file():
        raise InputError(f"there is no script {script}")
    out = out.resolve()  # the script may change its working directory
    _make_room(out, force)

    from .._torch import hooks, loading, settings

    failed: set[str] = set()

    def guard(graph: hooks.JitGraph, inputs: list[Any] | None) -> Any:
        def case(store: Path) -> Case:
            variables, statements = inductor_variables(), settings.precision_statements()
            setup = Setup("inductor", environment=variables, statements=statements)
            setup = with_imports(setup, loading.modules_behind(graph.module))
            return Case(with_settings(setup, graph.settings), graph.read(store, inputs))

        def is_new_fault(error: Exception) -> bool:
            # Torch tries a backward graph twice: with its forward graph, and when it is called.
            if not hooks.is_fault(error) or graph.module.code in failed:
                return False
            failed.add(graph.module.code)
            return True

        save = partial(capture.save_graph, make=case)
        return capture.saved_on_failure(out, graph.kind, save, level, is_new_fault)

    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    aoti = partial(capture.compile_and_package, out=out, repro_level=level)
    try:
        with hooks.watching(aoti, guard):
            runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        # The advice would otherwise be far above, behind the traceback.
        for folder in _cases(out):
            capture.print_next_step(folder, level)
        return 1
    return 0


def _cases(out: Path) -> list[Path]:
    names = re.compile(r"(aoti|inference|forward|backward)-\d+")
    return [path for path in sorted(out.glob("*")) if names.fullmatch(path.name)]


def _make_room(out: Path, force: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder")
    cases = [case for case in _cases(out) if (case / "case.json").exists()]
    if any(path not in cases and not path.name.endswith("-minified") for path in out.glob("*")):
        raise InputError(f"{out} holds other files; choose a new or empty folder")
    if cases and not force:
        raise InputError(f"{out} holds earlier cases; --force replaces them")
    for case in cases:
        shutil.rmtree(case)
