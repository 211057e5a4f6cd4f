"""Runs compiled code beside eager mode on copies of the inputs, and leaves no trace of it."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx

from .._case.failure import Kind
from .._case.watching import Timing
from .._torch import harness
from .._torch.accelerator import generator_states, keeping_generators
from .._torch.eager import Slot
from .._torch.judge import Judge, Mismatch, excess_of
from .._torch.training import Step, joint_program, keeping_modes, without_autocast
from .timing import quickest


class RandomError(Exception):
    """Eager mode drew random numbers, which compiled code draws in other ways."""


@dataclass(frozen=True)
class Difference:
    kind: Kind
    message: str
    in_backward: bool


@contextmanager
def undisturbed(*, runs_python: bool = False) -> Iterator[None]:
    """The program's random numbers, modes and hooks on saved tensors see nothing of the block."""
    with ExitStack() as stack:
        stack.enter_context(keeping_generators())
        if runs_python:  # a graph never draws from this generator, but another thread may
            stack.callback(random.setstate, random.getstate())
        stack.enter_context(keeping_modes())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if torch._C._autograd._top_saved_tensors_default_hooks(True):  # type: ignore[attr-defined]
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
            stack.enter_context(hooks)
        yield


@dataclass
class Comparison:
    """One graph in eager mode and compiled."""

    eager: fx.GraphModule
    compiled: Callable[..., Any]
    names: Sequence[str]  # of the inputs
    rounding: str = ""
    gradients: bool = False
    # The `excess_of` each result that float64 has shown to be rounding.
    _allowed: dict[Slot, float] = field(default_factory=dict)

    def run(
        self,
        inputs: Sequence[Any],
        marked: Callable[[], AbstractContextManager[None]],
        *,
        backward: bool,
        accuracy: bool = True,
    ) -> Difference | None:
        """Raises what eager mode raises. Compiled code runs inside `marked()`."""
        seeds = generator_states()
        eager = Step(inputs, None if backward else {}).run(self.eager)
        drew = seeds != generator_states()
        compiled, in_backward = Step(inputs, eager.cotangents), False
        try:
            with marked():
                compiled.forward(self.compiled)
                in_backward = True
                compiled.backward()
        except Exception as error:
            return error_difference(error, "run", in_backward)
        if not accuracy:
            return None
        if drew:
            raise RandomError
        wrong = self._wrong(inputs, eager, compiled)
        self.gradients |= bool(eager.gradients)
        if not (wrong := wrong or compiled.wrong_aliasing(eager, self.eager.graph)):
            return None
        first = harness.most_telling(wrong)
        return Difference("accuracy", self._worded(first), first.role == "gradient")

    def _wrong(self, inputs: Sequence[Any], eager: Step, compiled: Step) -> list[Mismatch]:
        actual, expected = compiled.results(), eager.results()
        with torch.no_grad():
            excess = {slot: excess_of(actual.get(slot), value) for slot, value in expected.items()}
        same_slots = actual.keys() == expected.keys()
        if same_slots and all(e <= self._allowed.get(slot, 0) for slot, e in excess.items()):
            return []
        joint = joint_program(self.eager, inputs, eager)
        with torch.no_grad(), without_autocast():
            verdict = Judge(joint).compare(actual)
        for slot in (Slot(found.role, found.index, found.call) for found in verdict.unsure):
            if excess[slot] < float("inf"):
                self._allowed[slot] = max(self._allowed.get(slot, 0), 2 * excess[slot])
        verdict = eager.named(verdict)
        if verdict.unsure:
            self.rounding = self._worded(max(verdict.unsure, key=lambda m: m.largest or 0))
        return verdict.wrong

    def _worded(self, mismatch: Mismatch) -> str:
        if mismatch.role == "output" or mismatch.index is None:
            return str(mismatch)
        name = self.names[mismatch.index] if mismatch.index < len(self.names) else "a cotangent"
        subject = f"the gradient of {name}" if mismatch.role == "gradient" else f"afterwards {name}"
        return f"{subject} {mismatch.message}"

    def timing(self, inputs: Sequence[Any], backward: bool) -> Timing:
        cotangents = Step(inputs).run(self.eager).cotangents if backward else {}
        return quickest(
            lambda: partial(Step(inputs, cotangents).run, self.eager),
            lambda: partial(Step(inputs, cotangents).run, self.compiled),
        )


def error_difference(error: Exception, stage: str, in_backward: bool = False) -> Difference:
    """Raises the error again if it is a fault of the machine."""
    report = harness.describe(error, stage)
    if report.kind == "environment" or isinstance(error, torch.OutOfMemoryError):
        raise error
    return Difference(
        "compile" if report.kind == "compile" else "runtime", report.message, in_backward
    )
