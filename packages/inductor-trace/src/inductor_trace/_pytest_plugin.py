"""The `compile_gate` fixture. pytest finds it through an entry point."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pytest

from ._analysis.check import Limits, violations
from ._format.gaps import Missing
from ._recording.record import record

_VIEWS = ("report", "graph_diagram", "orig_fx_graph_diagram")


@pytest.fixture
def compile_gate(tmp_path: Path) -> Callable[..., AbstractContextManager[Path]]:
    """`with compile_gate(max_graph_breaks=0): ...` traces the block, and then checks the trace.

    It takes the keywords of `inductor_trace.check`, and gives the trace's folder. Dynamo is reset
    first, so that what an earlier test compiled is compiled, and counted, again.
    """
    numbers = itertools.count(1)

    @contextmanager
    def gate(*, against: str | os.PathLike[str] | None = None, **numeric: Any) -> Iterator[Path]:
        import torch

        __tracebackhide__ = True
        limits = Limits(against=None if against is None else Path(against), **numeric)
        folder = tmp_path / f"compile-gate-{next(numbers)}"
        torch.compiler.reset()
        needs = set(limits.needs())
        profile, memory = bool(needs - {Missing.MEMORY}), Missing.MEMORY in needs
        with record(folder, profile=profile, memory=memory, skip=_VIEWS):
            yield folder
        if found := violations(folder, limits):
            pytest.fail("\n".join([*map(str, found), f"The trace: {folder}"]), pytrace=False)

    return gate
