"""Puts the stages of the CPU driver together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._ledger import Account
from ..._report import Skip
from ..._torch.basics import lasting_tensors
from ..base import Driver, Failure, Recording, Work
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
    on_host = True

    def record(
        self, work: Work, args: list[Any], account: Account
    ) -> tuple[Sequence[Any], Recording | Failure]:
        recorder = Recorder(work)
        outputs = recorder.record(args)
        if recorder.failure:
            return outputs, recorder.failure
        with lasting_tensors():
            fold_constants(recorder.tape)
            drop_unused(recorder.tape)
            return outputs, self._load(recorder.tape, account)

    def _load(self, tape: Tape, account: Account) -> Recording:
        if account.options.cpu_native:
            loop = build.load()
            if isinstance(loop, build.BuildError):
                reason = f"the C++ loop could not be built ({loop})"
                remedy = "Install a C++20 compiler and Python's headers, or set cpu_native=False"
            else:
                try:
                    return _InCpp(make_plan(tape, not account.options.cpu_exact), loop)
                except UnboxableError as error:
                    reason, remedy = f"the C++ loop is of no use: {error}", "Set cpu_native=False"
            account.skip(Skip("python_loop", f"{reason}, so the Python loop replays", remedy))
        return _InPython(make_plan(tape, own_kernels=False))

    def reset(self) -> None:
        if loop := build.loaded():
            loop.free_arenas()
