"""Follows a function line by line while it is traced, to learn which Python state it reads."""

from __future__ import annotations

import builtins
import datetime
import gc
import io
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from .._common.frames import Frame
from .._report import CaptureError
from .._torch import training
from .._torch.basics import MODULE_TABLES
from .lines import Line, lines_of
from .state import State, behind, is_library

# The library code that reads a program's state: layers, and containers that are written in Python.
_FOLLOWED = (
    *("torch.nn.", "torch.ao.", "torch.distributions.", "torch.optim."),
    *("collections.", "configparser.", "os.", "weakref.", "_weakrefset."),
)
_READS_NO_STATE = {
    *("torch", "sympy", "logging", "warnings"),
    *("abc", "contextlib", "enum", "functools", "importlib", "inspect", "typing"),
}
_OURS = (f"{__package__}.", training.__name__)
_OUTSIDE = {"secrets", "socket", "subprocess", "urllib"}
_FILE_METHODS = {
    "open",
    "read_text",
    "read_bytes",
    "exists",
    "is_file",
    "is_dir",
    "stat",
    "iterdir",
}
_SEEDING = {"manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"}
_BETWEEN = ("torch.", "torch_npu.", "contextlib")
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
_FROM_OUTSIDE = [
    *(getattr(time, clock + unit) for clock in _CLOCKS for unit in ("", "_ns")),
    *(builtins.open, builtins.input, os.urandom, os.stat, os.listdir, os.path.exists, uuid.uuid4),
]


class Reads:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.state = State()
        self.from_outside: tuple[str, Frame] | None = None
        self.prints: Frame | None = None
        self.rewinds_random_state = False
        self._done: set[tuple[CodeType, int, int]] = set()
        self._importing = 0
        # This finds most weights before the first trace, which saves a second one.
        self.state.use(MODULE_TABLES)
        self.state.reach(function, "the function")
        if isinstance(plain := getattr(function, "__func__", function), FunctionType):
            self.state.use([plain.__code__])
            for name in plain.__code__.co_names:
                if isinstance(plain.__globals__.get(name), nn.Module):
                    self.state.read_entry(plain.__globals__, name)

    @contextmanager
    def following(self) -> Iterator[None]:
        """The garbage collector waits, since its callbacks and finalizers would be followed too."""
        collects = gc.isenabled()
        gc.disable()
        try:
            with _tracer(self._on_call):
                yield
        finally:
            if collects:
                gc.enable()

    def paused(self) -> AbstractContextManager[None]:
        return _tracer(None)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and "__spec__" in frame.f_locals:
            self._importing += 1
            return self._on_import
        if frame.f_code.co_name in (*_SEEDING, "seed") and str(module).startswith("torch."):
            if not _is_called_by_checkpoint(frame):
                raise _seeding_error(frame.f_back or frame)
            self.rewinds_random_state = True
        if module == "torch.nn.parallel.distributed" and torch.is_grad_enabled():
            raise CaptureError(
                "it uses DistributedDataParallel, whose exchange of gradients a replay would leave "
                'out. Use torch.compile(backend="npugraph").'
            )
        if self._importing or str(module).startswith(_OURS):
            return None
        self.state.use([frame.f_code])
        if module == "pydantic.main":  # It hands its models to compiled code.
            self.state.read_all_of(list(frame.f_locals.values()))
        if is_library(module) and not f"{module}.".startswith(_FOLLOWED):
            self._on_library_call(frame, str(module).partition(".")[0])
            return None
        return self._on_line

    def _on_library_call(self, frame: FrameType, package: str) -> None:
        """Its lines are not followed, so it may read all of its arguments."""
        code, caller = frame.f_code, frame.f_back
        if package in _READS_NO_STATE or caller is None:
            return
        self.state.read_all_of(list(frame.f_locals.values()))
        if caller.f_trace and (
            package in _OUTSIDE or (package == "pathlib" and code.co_name in _FILE_METHODS)
        ):
            place = Frame(caller.f_code.co_filename, caller.f_lineno)
            self.from_outside = f"{package}'s {code.co_name}()", place

    def _on_import(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._importing -= event == "return"
        return self._on_import

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        """Runs before the line does, so guards hold the values from before its writes."""
        if event == "line":
            line = lines_of(frame.f_code)[frame.f_lineno]
            if (place := (frame.f_code, id(frame.f_globals), frame.f_lineno)) not in self._done:
                self._done.add(place)
                self._read_names(frame, line)
            if line.looks_up_names and frame.f_globals.get("__name__") != nn.Module.__module__:
                self._read_names_of_this_call(frame, line)
        return self._on_line

    def _read_names(self, frame: FrameType, line: Line) -> None:
        scope, place = frame.f_globals, Frame(frame.f_code.co_filename, frame.f_lineno)
        if _SEEDING & line.methods:
            raise _seeding_error(frame)
        self.state.use(line.attributes | line.strings)
        self.state.strings |= line.strings
        values = []
        for name in line.globals:
            is_builtin = name not in scope and name in frame.f_builtins
            values.append(
                frame.f_builtins[name] if is_builtin else self.state.read_entry(scope, name)
            )
        for name in line.imports:
            parts = str(scope.get("__name__")).split(".")
            for depth in range(len(parts) + 1):  # It may be relative to any enclosing package.
                full = ".".join(filter(None, [*parts[:depth], name]))
                for found in (full, full.partition(".")[0]):
                    self.state.reach(sys.modules.get(found), found)
        values += [frame.f_locals.get(name) for name in line.variables]
        for value in behind(values, line.attributes):
            takes = issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)
            if takes and self.state.was_reached(value):
                self.from_outside = f"an iterator ({type(value).__name__})", place
        for value in values:  # It grows, along the modules that the line goes through.
            if type(value) is ModuleType and is_library(value.__name__):
                for name in line.attributes & vars(value).keys():
                    if not any(vars(value)[name] is known for known in values):
                        values.append(self.state.read_entry(vars(value), name))
            elif value is print:
                self.prints = place
            elif any(value is source for source in _FROM_OUTSIDE):
                self.from_outside = f"{value.__name__}()", place
            elif value is datetime.datetime and line.attributes & {"now", "today", "utcnow"}:
                self.from_outside = "the clock", place

    def _read_names_of_this_call(self, frame: FrameType, line: Line) -> None:
        values = [frame.f_locals.get(name) for name in line.variables]
        self.state.use(value for value in values if type(value) is str)
        if not line.computes_names:
            return
        # The name is unknown, so take all attributes of each object that the line has at hand.
        if "globals" in line.globals:
            for name in list(frame.f_globals):
                if not name.startswith("__"):
                    self.state.read_entry(frame.f_globals, name)
        values += [frame.f_globals.get(name) for name in line.globals]
        self.state.read_all_of(behind(values, line.attributes))


def _is_called_by_checkpoint(frame: FrameType | None) -> bool:
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_BETWEEN):
        if module == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


def _seeding_error(frame: FrameType) -> CaptureError:
    return CaptureError(
        f"it sets a random seed or state at {frame.f_code.co_filename}:{frame.f_lineno}, which a "
        "replay would not. Set it before each call."
    )


@contextmanager
def _tracer(function: Any) -> Iterator[None]:
    outer = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(outer)
