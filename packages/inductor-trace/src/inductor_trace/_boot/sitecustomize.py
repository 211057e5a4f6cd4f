"""Start recording, or watching for `tune`, in this interpreter once it imports torch.

Python imports this file at start-up because its folder is on PYTHONPATH, which child processes
inherit. Nothing else is imported early, so a script can still set torch's environment variables.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(__file__)  # noqa: PTH120
COMMON = os.path.join(os.path.dirname(HERE), "_common")  # noqa: PTH118, PTH120


def _start(_torch: object) -> None:
    if job := os.environ.pop("INDUCTOR_TRACE_TUNE", None):
        from inductor_trace._tuning.child.capture import Capture

        Capture(job).start()
        return
    try:
        from inductor_trace._recording.record import join_launch

        join_launch()
    except Exception as error:
        print(f"inductor-trace: process {os.getpid()} is not traced: {error}", file=sys.stderr)
        _leave_gap(f"process {os.getpid()} could not be traced: {error}")


def _leave_gap(reason: str) -> None:
    """Write a `Process` by hand, since this interpreter may lack the package."""
    import contextlib
    import json
    import pathlib

    name = f"untraced-{os.getpid()}"
    process = {"name": name, "rank": 0, "gaps": [{"part": "part of the program", "reason": reason}]}
    with contextlib.suppress(OSError, KeyError):
        folder = pathlib.Path(os.environ["INDUCTOR_TRACE_FOLDER"], "processes")
        folder.mkdir(exist_ok=True)
        (folder / f".{name}").write_text(json.dumps(process))
        (folder / f".{name}").replace(folder / f"{name}.json")


def _load(name: str, path: list[str]) -> object:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != HERE]
    _load("import_watch", [COMMON]).ImportWatch().after("torch", _start)  # type: ignore[attr-defined]
    # This file hides the sitecustomize that the user or the distribution may have.
    if hidden := _load("sitecustomize", sys.path):
        sys.modules["sitecustomize"] = hidden  # type: ignore[assignment]
