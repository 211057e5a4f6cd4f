"""A small program that is run in eager and with the backend, and that prints as a script.

A sample is source text, and that very text is what runs. So its script shows what the check saw.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._common.text import error_line
from .comparing import Mismatch, is_as_close, mismatches
from .judging import Subject, Verdict, attempt, restoring_state
from .observing import observe

Seen = dict[str, Any]

_DRIVER = """\
f, calls = build()
g, same_calls = build()
compiled = torch.compile(g, backend=backend, fullgraph=True, dynamic={dynamic})
for inputs, same_inputs in zip(calls, same_calls):
    expected = observe(f, inputs, backward={backward})
    actual = observe(compiled, same_inputs, backward={backward})
    torch.testing.assert_close(actual, expected, rtol={rtol:g}, atol={atol:g}, equal_nan=True)
"""


class EagerError(Exception):
    """Eager itself cannot run the sample."""


@dataclass(frozen=True)
class Sample:
    """`source` defines `build()`, which gives a function or module, and the inputs of its calls."""

    source: str
    backward: bool
    dynamic: bool
    tolerance: tuple[float, float]
    has_arbitrary_values: bool = False

    def script(self, loading: str) -> str:
        rtol, atol = self.tolerance
        driver = _DRIVER.format(dynamic=self.dynamic, backward=self.backward, rtol=rtol, atol=atol)
        head = "from __future__ import annotations\nimport torch"
        return "\n\n\n".join([head, self.source, source_of(observe), f"{loading}\n{driver}"])

    @functools.cached_property
    def build(self) -> Callable[[], tuple[Any, list[list[torch.Tensor]]]]:
        names = {"torch": torch, "__name__": "__main__"}
        exec(compile(self.source, "<sample>", "exec"), names)
        return names["build"]  # type: ignore[return-value]

    @functools.cached_property
    def in_eager(self) -> tuple[list[Seen], bool]:
        """What each call shows, and whether its values can be compared. Raises `EagerError`."""
        try:
            f, calls = self.build()
            devices = {x.device for inputs in calls for x in inputs}
            torch.manual_seed(0)
            before = _random_state(devices)
            with warnings.catch_warnings(action="ignore"):
                seen = [observe(f, inputs, self.backward) for inputs in calls]
        except Exception as error:
            raise EagerError(error_line(error)) from error
        return seen, _random_state(devices) == before and not self.has_arbitrary_values

    @functools.cached_property
    def in_float64(self) -> list[Seen]:
        """Empty for a call that eager cannot make in float64."""
        f, calls = self.build()
        f, found = f.double() if isinstance(f, torch.nn.Module) else f, []
        for inputs in calls:
            try:
                found.append(observe(f, list(map(_widened, inputs)), self.backward))
            except Exception:
                found.append({})
        return found

    def differs_from(self, other: Sample) -> bool:
        """In eager, by more than the tolerance. Raises `EagerError`."""
        ours, theirs = ([list(seen.values()) for seen in s.in_eager[0]] for s in (self, other))
        return self.in_eager[1] and any(mismatches("", ours, theirs, self.tolerance))

    def compiled(self, backend: Any) -> tuple[Any, list[list[torch.Tensor]]]:
        f, calls = self.build()
        return torch.compile(f, backend=backend, fullgraph=True, dynamic=self.dynamic), calls


@functools.cache
def source_of(definition: Any) -> str:
    return inspect.getsource(definition).strip()


def judge_sample(sample: Sample, subject: Subject) -> Verdict:
    """Raises `EagerError`. A failure or a refusal is tried with torch's own backend too."""
    expected, _ = sample.in_eager
    script = sample.script(subject.loading)
    subject.announce(script)

    def run(backend: Any) -> Verdict:
        # A copy has its own code objects, so Dynamo has nothing cached for it.
        compiled, calls = replace(sample).compiled(backend)
        for call, inputs in enumerate(calls):
            actual = observe(compiled, inputs, sample.backward)
            if found := _first_mismatch(sample, call, expected[call], actual):
                where = " in the second call" if call else ""
                return Verdict("wrong", found.what + where, found.expected, found.actual)
        return Verdict("pass")

    def verdict_for(backend: Any) -> Verdict:
        with restoring_state():
            return attempt(lambda: run(backend))

    verdict = subject.judged(verdict_for)
    return verdict if verdict.result == "pass" else replace(verdict, program=script)


def _first_mismatch(sample: Sample, call: int, expected: Seen, actual: Seen) -> Mismatch | None:
    for name in {**expected, **actual}:
        if name not in expected or name not in actual:
            there = ("present" if name in seen else "missing" for seen in (expected, actual))
            return Mismatch(name, next(there), next(there))
        for found in mismatches(name, expected[name], actual[name], sample.tolerance):
            if not found.of_values:
                return found
            if sample.in_eager[1]:
                exact = sample.in_float64[call].get(name)
                if not is_as_close(expected[name], actual[name], exact, sample.tolerance):
                    return found
    return None


def _widened(x: torch.Tensor) -> torch.Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        return x
    wide = torch.complex128 if x.is_complex() else torch.float64
    return x.detach().to(wide).requires_grad_(x.requires_grad)


def _random_state(devices: set[torch.device]) -> list[bytes]:
    states = [torch.get_rng_state()]
    states += [torch.get_device_module(d).get_rng_state() for d in devices if d.type != "cpu"]
    return [bytes(state.tolist()) for state in states]
