"""When a new shape is recorded: ahead of time, or a little in each call that runs unrecorded."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from .._analysis.layouts import is_recordable, span
from .._drivers.base import Work
from .._torch.basics import normal_tensors

at_once = ContextVar("at_once", default=False)


@contextmanager
def recording_at_once() -> Iterator[None]:
    token = at_once.set(True)
    try:
        yield
    finally:
        at_once.reset(token)


def warm_up(function: Callable[..., Any], inputs: Iterable[Any]) -> None:
    """Call `function` on each of `inputs`, and record at once every new shape that this meets.

    A tuple gives positional arguments, a mapping keywords, and anything else one argument.
    `function` may be anything that calls a captured or compiled one, such as a model's `encode`.
    """
    with recording_at_once():
        for one in inputs:
            if isinstance(one, Mapping):
                function(**one)
            else:
                function(*(one if isinstance(one, tuple) else (one,)))


def copies_of(args: list[Any], work: Work) -> list[Any]:
    """For a run that the caller must neither notice nor disturb. Weights are only read."""

    def copy(tensor: Tensor) -> Tensor:
        flat = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))
        return flat.clone().as_strided(tensor.shape, tensor.stride())

    shared = work.static - work.written
    with normal_tensors():
        return [
            copy(arg) if isinstance(arg, Tensor) and is_recordable(arg) and i not in shared else arg
            for i, arg in enumerate(args)
        ]


class Pending:
    """A recording that is being made in steps."""

    def __init__(self, steps: Generator[None, None, None]) -> None:
        self._steps, self._credit = steps, 0.0

    def advance(self, seconds: float) -> bool:
        """Work for about so long, less what earlier steps took too much. True at the end."""
        self._credit += seconds
        # Only steps are charged, or the calls of a tiny graph could never pay for one.
        while self._credit > 0:
            start = time.perf_counter()
            with normal_tensors():
                if next(self._steps, self) is self:
                    return True
            self._credit -= time.perf_counter() - start
        return False
