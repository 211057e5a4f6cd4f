"""The samples for a model and calls that are given in code."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any

import torch

from ..._common.text import error_line
from ..._format.storage import TraceError
from . import job as jobs
from .job import Mode
from .sampler import Sampler, differentiated

_MOST_CALLS = 5000


def sampler_of(model: Any, calls: Iterable[Any], generate: bool) -> Sampler:
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, torch.nn.Module):
        raise TraceError(f"tune takes an nn.Module, not {type(model).__name__}")
    if isinstance(calls, torch.Tensor | Mapping) or not isinstance(calls, Iterable):
        raise TraceError("calls must be a list of calls, such as [(x,), (y,)]")
    if generate and not hasattr(model, "generate"):
        raise TraceError(f"{type(model).__name__} has no method generate")
    sampler = Sampler(model)
    mode = Mode.now(model, "generate" if generate else "__call__", sampler.device)
    mode = mode._replace(grad=mode.grad and model.training and not generate)
    given = map(_arguments, itertools.islice(calls, _MOST_CALLS))
    samples = [sample for call in given if (sample := sampler.add(*call, mode))]
    if not sampler.calls:
        raise TraceError("calls is empty")
    if samples:
        # One call of a copy shows what has a gradient, and how many calls a round can afford.
        start = perf_counter()
        outputs = _outputs(sampler, samples[0].inputs, mode)
        seconds = (perf_counter() - start) * (3 if mode.grad else 1)
        reached = {index for index, output in enumerate(outputs) if output.requires_grad}
        for sample in samples:
            sample.backward = differentiated([output.ndim for output in outputs], reached)
            sample.seconds = seconds
    return sampler


def _outputs(sampler: Sampler, inputs: Any, mode: Mode) -> list[torch.Tensor]:
    try:
        model = copy.deepcopy(sampler.model)
        with sampler.own_random_numbers(), mode.applied(model):
            args, kwargs = jobs.copied(inputs, sampler.model)
            return jobs.tensors_in(getattr(model, mode.method)(*args, **kwargs))
    except Exception as error:
        name = type(sampler.model).__name__
        raise TraceError(
            f"a copy of {name} fails on the first call: {error_line(error)}"
        ) from error


def _arguments(call: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(call, Mapping):
        return (), dict(call)
    if not isinstance(call, tuple | list):
        return (call,), {}
    if len(call) == 2 and isinstance(call[0], tuple | list) and isinstance(call[1], dict):
        return tuple(call[0]), call[1]
    return tuple(call), {}
