"""How much of a model ran in the backend, and which operators ran in PyTorch."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._backend.fallbacks import Division, log
from ..._torch import checking
from ..observing import observe
from ..samples import Sample

_FORWARD, _BACKWARD = "aot-utils: the model", "autograd::engine::evaluate_function"


@dataclass
class Coverage:
    total: int = 0
    missing: Counter[str] = field(default_factory=Counter)

    @property
    def share(self) -> float:
        return round(max(0.0, 1 - self.missing.total() / max(self.total, 1)), 3)


@contextmanager
def listening() -> Iterator[Coverage]:
    """Exact counts of nodes, from any `make_backend` that compiles meanwhile."""
    found = Coverage()

    def note(record: logging.LogRecord) -> bool:
        if isinstance(record.msg, Division):
            found.total += record.msg.compiled + len(record.msg.left)
            found.missing.update(record.msg.left)
        return True

    log.addFilter(note)
    try:
        yield found
    finally:
        log.removeFilter(note)


def profiled(sample: Sample, backend: Any) -> Coverage:
    """An estimate for any other backend: the kernels of PyTorch's that still run, over eager's."""
    return Coverage(
        _kernels(*sample.build(), sample).total(), _kernels(*sample.compiled(backend), sample)
    )


def _kernels(model: Any, calls: list[list[torch.Tensor]], sample: Sample) -> Counter[str]:
    observe(model, calls[0], sample.backward)
    model.forward = torch.profiler.record_function(_FORWARD)(model.forward)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        observe(model, calls[1], sample.backward)
    roots = (event for event in profile.events() or () if event.cpu_parent is None)
    inside = (event for event in roots if event.name.startswith((_FORWARD, _BACKWARD)))
    return Counter(name for event in inside for name in _outermost_kernels(event))


def _outermost_kernels(event: Any) -> Iterator[str]:
    name = event.name.removeprefix("aten::")
    if name == event.name or checking.is_composite(name):
        for child in event.cpu_children:
            yield from _outermost_kernels(child)
    elif checking.computes(name):
        yield f"aten.{name}"
