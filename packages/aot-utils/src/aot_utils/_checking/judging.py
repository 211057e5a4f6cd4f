"""Run one case in this process, and say how it ended."""

from __future__ import annotations

import importlib
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .._backend.fallbacks import FallbackError
from .._common.text import error_line, first_line
from .._torch import checking
from .catalog import Case
from .comparing import mismatches
from .results import Result

_FALLBACK = re.compile(r"\b(fall(s|ing|en)?|fell)[ _-]?back|WON'T CONVERT", re.IGNORECASE)
_FAILED = re.compile(r"\bfail(ed|ure)\b", re.IGNORECASE)
# An error that is raised in these folders, and not in the backend, means that the backend has
# returned something unusable.
_CALLERS = (
    Path(torch.__file__).parent / "_functorch",
    Path(torch.__file__).parent / "autograd",
    Path(__file__).parent / "cases",
    Path(__file__).parent / "observing.py",
)
_LONGEST_LINE = 300
CONTROL = "aot_eager"


@dataclass
class Verdict:
    result: Result
    detail: str = ""
    expected: str | None = None
    actual: str | None = None
    key: str | None = None
    fallback: str | None = None
    cause: str | None = None
    program: str | None = None
    torch_fault: bool = False
    modes: dict[str, Result] = field(default_factory=dict)
    share: float | None = None
    missing: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Subject:
    """The backend under test. `loading` is code that names it; `announce` takes each script."""

    backend: str | Callable[..., Any]
    loading: str
    announce: Callable[[str], object]

    def judged(self, verdict_for: Callable[[Any], Verdict]) -> Verdict:
        """With the blame: it is torch's if the graph fares no better when it is run as traced."""
        verdict = verdict_for(self.backend)
        if verdict.result not in ("wrong", "refused"):
            return verdict
        is_torchs = self.backend == CONTROL or verdict_for(CONTROL).result == verdict.result
        return replace(verdict, torch_fault=is_torchs)


def judge_case(case: Case, device: str, subject: Subject) -> Verdict:
    subject.announce(case.program(subject.loading, device, None))
    verdict = subject.judged(lambda backend: judge(case, backend, device))
    if verdict.result == "pass":
        return verdict
    cause = case.cause if verdict.result in ("wrong", "warning") else None
    return replace(verdict, cause=cause, program=case.program(subject.loading, device, verdict.key))


def judge(case: Case, backend: str | Callable[..., Any], device: str) -> Verdict:
    function = getattr(importlib.import_module(f"{__package__}.cases.{case.module}"), case.function)

    def seeded() -> Callable[..., torch.Tensor]:
        """Inputs have their own generator, so they stay the same if the backend draws numbers.

        It is the CPU's, so that they are also the same on every device.
        """
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1)

        def rand(*size: Any, requires_grad: bool = False, **options: Any) -> torch.Tensor:
            values = torch.randn(*size, generator=generator, **options)
            return values.to(device).requires_grad_(requires_grad)

        return rand

    def compile(target: Callable[..., Any], fullgraph: bool = True, **settings: Any) -> Any:
        return torch.compile(target, backend=backend, fullgraph=fullgraph, **settings)

    with restoring_state():
        torch.compiler.reset()
        try:
            expected = function(lambda target, **_: target, seeded())
        except Exception as error:
            return Verdict("refused", f"eager cannot run this on {device}: {_line(error)}")
        return attempt(lambda: _compare(expected, function(compile, seeded())))


def attempt(compile_and_compare: Callable[[], Verdict]) -> Verdict:
    """Its verdict, unless it raises or the work was not the backend's."""
    graphs = checking.graphs_compiled()
    try:
        with _watching_for_fallbacks() as messages:
            verdict = compile_and_compare()
    except Exception as error:
        return _error_verdict(error)
    if verdict.result == "wrong":
        return verdict
    if checking.graphs_compiled() == graphs:
        fallback = ": ".join(["Dynamo ran it in eager", *messages[:1]])
        return Verdict("fell_back", fallback, fallback=fallback)
    if messages and verdict.result == "pass":
        return Verdict("fell_back", messages[0], fallback=messages[0])
    return replace(verdict, fallback=next(iter(messages), None))


def _compare(expected: dict[str, Any], actual: dict[str, Any]) -> Verdict:
    for key in sorted(expected, key=lambda key: key.startswith("ideally")):
        for found in mismatches(key, expected[key], actual[key]):
            result: Result = "warning" if key.startswith("ideally") else "wrong"
            return Verdict(result, found.what, found.expected, found.actual, key)
    return Verdict("pass")


def _error_verdict(error: Exception) -> Verdict:
    if own := checking.compile_error(error):
        return Verdict("refused", _line(own))
    # With `specialize`, a strict backend compiles in the first call of each shape.
    if isinstance(error, FallbackError):
        return Verdict("refused", _line(error))
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    if any(map(raised_in.is_relative_to, _CALLERS)):
        return Verdict(
            "wrong", "what the backend returned cannot be used", "no error", _line(error)
        )
    return Verdict("wrong", "it compiled, and then raised an exception", "no error", _line(error))


def _line(error: BaseException) -> str:
    return error_line(error)[:_LONGEST_LINE]


@contextmanager
def _watching_for_fallbacks() -> Iterator[list[str]]:
    """A backend that hides a fallback in a debug message has still fallen back."""
    messages: list[str] = []
    make_record, root = logging.getLogRecordFactory(), logging.getLogger()

    def listen(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        from_torch, text = record.name.partition(".")[0] == "torch", str(record.msg)
        if from_torch and record.levelno < logging.WARNING:
            return record
        # As in `logging`, a message that cannot be formatted is no error.
        with suppress(Exception):
            text = record.getMessage()
        if _FALLBACK.search(text) or (not from_torch and _FAILED.match(text)):
            messages.append(first_line(text)[:_LONGEST_LINE])
        return record

    level = root.level
    logging.setLogRecordFactory(listen)
    root.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield messages
    finally:
        root.setLevel(level)
        logging.setLogRecordFactory(make_record)
    texts = (first_line(str(warning.message))[:_LONGEST_LINE] for warning in caught)
    messages += filter(_FALLBACK.search, texts)


@contextmanager
def restoring_state() -> Iterator[None]:
    """So that a backend which changes torch's settings fails only the case that looks at them."""
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    precision = torch.get_float32_matmul_precision()
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
        torch.use_deterministic_algorithms(deterministic)
