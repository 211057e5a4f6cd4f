"""Puts the stages of the CPU driver together."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from ..._analysis.piece import run_to_end
from ..._options import Options
from ..._report import Kind, Skip
from ..._torch.basics import normal_tensors
from ..base import Attempt, Driver, Recording, Work
from . import build
from .boxing import UnboxableError, boxed
from .plan import Plan, make_plan
from .python_loop import PythonLoop
from .recorder import Recorder
from .simplify import drop_unused, fold_constants
from .tape import Tape


class _InCpp(Recording):
    engine = "cpu, C++ loop"

    def __init__(self, plan: Plan, loop: Any) -> None:
        self.replay = loop.Tape(boxed(plan)).replay
        self.own_bytes, self.shared_bytes = len(plan.constants), plan.arena_bytes


class _InPython(Recording):
    engine = "cpu, Python loop"

    def __init__(self, plan: Plan) -> None:
        self.replay = PythonLoop(plan).replay
        self.own_bytes, self.shared_bytes = len(plan.constants) + plan.arena_bytes, 0


class CpuDriver(Driver):
    name = "cpu"
    on_host = can_pause = True

    def record(self, work: Work, args: list[Any], options: Options, kind: Kind) -> Attempt:
        return run_to_end(self.record_in_steps(work, args, options, pauses=False))

    def record_in_steps(
        self, work: Work, args: list[Any], options: Options, pauses: bool = True
    ) -> Generator[None, None, Attempt]:
        recorder = Recorder(work)
        outputs = yield from recorder.record(args, pauses)
        if recorder.skip:
            return Attempt(outputs, None, recorder.skip, recorder.node)
        with normal_tensors():
            fold_constants(recorder.tape)
            drop_unused(recorder.tape)
        yield
        with normal_tensors():
            return Attempt(outputs, *self._load(recorder.tape, options))

    def _load(self, tape: Tape, options: Options) -> tuple[Recording, Skip | None]:
        skip = None
        if options.cpu_native:
            loop = build.load()
            if isinstance(loop, build.BuildError):
                reason = f"the C++ loop could not be built ({loop})"
                remedy = "Install a C++20 compiler and Python's headers, or set cpu_native=False"
            else:
                try:
                    return _InCpp(make_plan(tape, not options.cpu_exact), loop), None
                except UnboxableError as error:
                    reason, remedy = f"the C++ loop cannot run it: {error}", "Set cpu_native=False"
            skip = Skip("python_loop", f"{reason}, so the Python loop replays", remedy)
        return _InPython(make_plan(tape, own_kernels=False)), skip

    def reset(self) -> None:
        if loop := build.loaded():
            loop.free_arenas()
