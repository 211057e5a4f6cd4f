"""Starts the checks in this interpreter once it imports torch.

Python imports this file at start-up because its folder is on PYTHONPATH, which child processes
inherit. Nothing else is imported early, so a script can still set torch's environment variables.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]


def _imported(name: str, folders: list[str]) -> Any:
    if (spec := PathFinder.find_spec(name, folders)) and spec.loader:
        spec.loader.exec_module(module := module_from_spec(spec))
        return module
    return None


def _join(_torch: object) -> None:
    try:
        from aoti_minifier._checks.startup import join

        join(run)
    except Exception as error:  # this may be another Python, which lacks the package
        if run.is_dir():
            (run / f"{os.getpid()}.unwatched").write_text(str(error), "utf-8")


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if Path(entry) != PACKAGE / "_boot"]
    # This file hides the sitecustomize that the user or the distribution may have.
    if hidden := _imported("sitecustomize", sys.path):
        sys.modules["sitecustomize"] = hidden
    # Inductor's own probes and compile workers run none of the user's code.
    command = " ".join(sys.orig_argv[1:3])
    is_inductors = "compile_worker" in command or "from ctypes import cdll" in command
    if "AOTI_MINIFIER_RUN" in os.environ and not is_inductors:
        run = Path(os.environ["AOTI_MINIFIER_RUN"])
        _imported("import_watch", [str(PACKAGE / "_common")]).ImportWatch().after("torch", _join)
        if (run / "workaround.py").exists():
            _imported("workaround", [str(run)])
