"""Join allocations with the lines that were running.

A trace function notes the time of each line of the user's code and of Inductor's wrappers. Now and
then the allocations so far are matched with those notes, so neither grows with the run.
"""

from __future__ import annotations

import bisect
import os
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, Literal

import torch

from ..._common.frames import is_users
from ..._format.gaps import Missing
from ..._format.model import Graph
from ..._format.times import Phase
from ..session import Session
from .allocations import Allocations
from .generated import source_lines
from .holders import Address, Held, held_tensors, storages
from .peak import Block, Change, Peak, Place, Where

_PART = Missing.MEMORY.part()
_MOST_NOTES, _LONGEST_NS = 200_000, 5 * 10**9
_STDLIB = f"{sysconfig.get_path('stdlib')}/"

_Kind = Literal["lines", "backward", "optimizer", "model", "parameter"]
_LANDMARKS: dict[tuple[str, str], _Kind] = {
    ("torch/autograd/graph.py", "_engine_run_backward"): "backward",
    ("torch/optim/optimizer.py", "wrapper"): "optimizer",
    ("torch/nn/modules/module.py", "_call_impl"): "model",
    ("torch/_dynamo/eval_frame.py", "compile_wrapper"): "model",
    ("torch/nn/modules/module.py", "register_parameter"): "parameter",
}
_Tracer = Callable[[FrameType, str, Any], Any]


class Tracker:
    def __init__(
        self, session: Session, own_work: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`own_work` keeps a block out of the program's times."""
        self._session, self._own_work, self._pid = session, own_work, os.getpid()
        self._allocations: Allocations | None = None
        self._thread = threading.get_ident()
        self._peaks: dict[str, Peak] = {}
        self._kinds: dict[tuple[str, str], _Kind | None] = {}
        self._wrappers: dict[str, dict[int, tuple[str, int]]] = {}
        self._registered: dict[Address, Place] = {}
        self._open: list[_Kind] = []
        self._compiling = self._has_optimizer = False
        self._backwards = self._steps = self._returns = 0
        # The time, file and line of each line that began; the time of each change of phase.
        self._lines: list[tuple[int, str, int]] = [(0, "", 0)]
        self._phases: list[tuple[int, Phase, int, int]] = [(0, "forward", 0, 0)]
        self._matched_at = perf_counter_ns()

    def start(self) -> None:
        with self._session.guard(_PART):
            if sys.gettrace() is not None:
                raise RuntimeError("a debugger or a coverage tool is tracing the program")
            self._allocations, self._thread = Allocations(), threading.get_ident()
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if self._kind(frame.f_code) == "lines":
                    frame.f_trace = self._on_line
                frame = frame.f_back
            sys.settrace(self._on_call)

    def stop(self) -> None:
        if self._is_running():
            if sys.gettrace() != self._on_call and not self._compiling:
                self._session.gap(_PART, "the program's own trace function hid some lines")
            else:
                sys.settrace(None)
            self._match(look=True, resume=False)

    def give_up(self, reason: str) -> None:
        if self._is_running():
            self.stop()
            self._session.gap(_PART, reason)

    def save(self) -> None:
        """A process that has run no model, such as a launcher, leaves nothing."""
        if self._peaks and (self._returns or self._wrappers):
            peak = max(self._peaks.values(), key=lambda it: (it.device != "cpu", it.bytes))
            with self._session.guard(_PART):
                self._session.save_measured(peak.memory())

    def watch(self, compiled: Any, graph: Graph) -> None:
        if self._allocations and not graph.aot:
            file = compiled.current_callable.__globals__["__file__"]
            is_python = graph.code_file.endswith(".py")
            self._wrappers[file] = source_lines(graph, compiled.source_code) if is_python else {}

    def compiling(self, begins: bool) -> None:
        """The compiler's own Python is not traced, which would make it several times slower."""
        if self._is_running():
            self._compiling = begins
            self._note_phase()
            if sys.gettrace() in (None, self._on_call):
                sys.settrace(None if begins else self._on_call)
        elif self._allocations and torch._C._current_graph_task_id() == -1:
            self._session.gap(_PART, "only the thread that began recording is followed")

    def _is_running(self) -> bool:
        return self._allocations is not None and threading.get_ident() == self._thread

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> _Tracer | None:
        if (kind := self._kind(frame.f_code)) is None:
            return None
        if kind == "lines":
            return self._on_line
        if kind == "parameter":
            # A weight that is mapped from a file, or loaded by another thread, gets this line.
            for address, _ in storages(frame.f_locals.get("param")):
                self._registered[address] = self._place(*self._lines[-1][1:])
            return None
        if kind == "model" and self._open:
            return None
        self._open.append(kind)
        self._backwards += kind == "backward"
        self._note_phase()
        # On a model's call, the account of time takes this flag for a mark of its own.
        frame.f_trace_lines = kind == "model"
        return self._on_return

    def _on_line(self, frame: FrameType, event: str, _argument: Any) -> _Tracer | None:
        if self._allocations is None:
            return None
        running: FrameType | None = frame
        if event == "return":
            running = frame.f_back
            while running is not None and self._kind(running.f_code) != "lines":
                running = running.f_back
        if running is not None:
            file, line = running.f_code.co_filename, running.f_lineno
            if file not in self._wrappers or line in self._wrappers[file]:
                self._lines.append((perf_counter_ns(), file, line))
        if len(self._lines) > _MOST_NOTES and not self._open:
            self._match(look=False)
        return self._on_line

    def _on_return(self, _frame: FrameType, event: str, _result: Any) -> _Tracer | None:
        if event != "return" or self._allocations is None:
            return self._on_return
        kind = self._open.pop()
        self._has_optimizer |= kind == "optimizer"
        if not self._open:
            self._returns += 1
            if self._has_optimizer:
                self._steps += kind == "optimizer"
            else:
                self._steps += kind == "backward" or not torch.is_grad_enabled()
        self._note_phase()
        if not self._open:
            # Looking through Python's objects is slow, so it is done ever more rarely.
            look = self._returns < 4 or self._returns.bit_count() == 1
            if look or perf_counter_ns() - self._matched_at > _LONGEST_NS:
                self._match(look)
                self.save()
        return self._on_return

    def _note_phase(self) -> None:
        phase: Phase = "forward"
        if self._compiling:
            phase = "compile"
        elif "backward" in self._open:
            phase = "backward"
        elif self._open[-1:] == ["optimizer"]:
            phase = "optimizer"
        self._phases.append((perf_counter_ns(), phase, self._backwards, self._steps))

    def _kind(self, code: CodeType) -> _Kind | None:
        key = code.co_filename, code.co_name
        if key not in self._kinds:
            file, name = key
            landmarks = (k for (f, n), k in _LANDMARKS.items() if n == name and file.endswith(f))
            is_stdlib = file.startswith(_STDLIB) and "-packages/" not in file
            is_traced = is_users(file) and not is_stdlib and file != "<string>"
            self._kinds[key] = next(landmarks, "lines" if is_traced else None)
        return self._kinds[key]

    def _place(self, file: str, line: int) -> Place:
        if file in self._wrappers:
            return self._wrappers[file].get(line)
        return (file, line) if file and line else None

    def _match(self, look: bool, resume: bool = True) -> None:
        allocations, self._allocations = self._allocations, None
        assert allocations is not None
        if os.getpid() != self._pid:  # A forked child, such as a data loader's worker.
            sys.settrace(None)
            torch.autograd._disable_profiler()
            return
        with self._own_work(), self._session.guard(_PART):
            # Before the profiler ends, so that it sees what a garbage collection frees.
            held = held_tensors() if look else None
            events = allocations.end()
            self._allocations = Allocations() if resume else None
            changes: defaultdict[str, list[Change]] = defaultdict(list)
            line_times, phase_times = ([n[0] for n in ns] for ns in (self._lines, self._phases))
            for time, device, address, size in events:
                _, file, line = self._lines[bisect.bisect(line_times, time) - 1]
                _, *phase = self._phases[bisect.bisect(phase_times, time) - 1]
                where = Where(self._place(file, line), *phase)  # type: ignore[arg-type]
                changes[device].append(Change(time, address, size, where))
            for device, found in changes.items():
                blocks = None if held is None else self._blocks(held, device)
                self._peaks.setdefault(device, Peak(device)).add(found, blocks)
            if held and not resume:
                for device in sorted({device for device, _ in held} - self._peaks.keys()):
                    self._session.gap(_PART, f"torch's profiler saw no allocation on {device}")
        self._lines, self._phases = self._lines[-1:], self._phases[-1:]
        self._matched_at = perf_counter_ns()

    def _blocks(self, held: dict[Address, Held], device: str) -> dict[int, Block]:
        return {
            address[1]: Block(size, Where(self._registered.get(address), "forward", 0, 0), role)
            for address, (size, role) in held.items()
            if address[0] == device and size
        }


TRACER_CODES = [
    tracer.__code__ for tracer in (Tracker._on_call, Tracker._on_line, Tracker._on_return)
]
