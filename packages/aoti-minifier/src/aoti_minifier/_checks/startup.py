"""Puts the checks into a process of a watched program, as it imports each part of torch."""

from __future__ import annotations

import atexit
import functools
import importlib
import random
import sys
from pathlib import Path
from typing import Any

import msgspec

from .._case.watching import OPTIONS_FILE, Watch
from .._common.import_watch import ImportWatch
from .session import Session

# For each mode: a module of torch, the function in it, and ours that is called in its place.
_COMPILER = "torch._dynamo.output_graph", "OutputGraph.call_user_compiler"
_RECORDING = [
    ("torch._dynamo.eval_frame", "OptimizeContext.__call__", "functions.wrap_function"),
    (*_COMPILER, "functions.run_graph_eagerly"),
]
_HOOKS = {
    "graphs": [
        (*_COMPILER, "graphs.compile_graph"),
        ("torch._dynamo.eval_frame", "OptimizeContext.__call__", "functions.count_function"),
        ("torch.autograd", "_engine_run_backward", "backward.run_backward"),
        ("torch.export", "export", "packages.export"),
        ("torch._inductor", "aoti_compile_and_package", "packages.compile_package"),
        ("torch._inductor", "aoti_load_package", "packages.load_package"),
        ("torch.export.pt2_archive._package", "AOTICompiledModel.__call__", "packages.call"),
    ],
    "eager": _RECORDING,
    "traced": _RECORDING,
}


def join(run: Path) -> None:
    options = msgspec.json.decode((run / OPTIONS_FILE).read_bytes(), type=Watch)
    session, imports = Session(options, run), ImportWatch()
    if options.mode != "graphs":
        _seed()
    atexit.register(session.close)
    for module, name, hook in _HOOKS[options.mode]:
        imports.after(module, functools.partial(_replace, name=name, hook=hook, session=session))


def _seed() -> None:
    """So that two runs of a script that sets no seed are the same."""
    random.seed(0)
    sys.modules["torch"].manual_seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)


def _replace(owner: Any, name: str, hook: str, session: Session) -> None:
    *path, attribute = name.split(".")
    owner = functools.reduce(getattr, path, owner)
    original = getattr(owner, attribute)
    module, function = hook.split(".")

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if session.paused:
            return original(*args, **kwargs)
        # Not before now, since torch was in the middle of its own imports.
        ours = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return ours(session, original, *args, **kwargs)

    setattr(owner, attribute, hooked)
