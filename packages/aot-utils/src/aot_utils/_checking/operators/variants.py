"""The samples of each mode, made from an operator's recorded calls."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import torch

from ..._torch.opinfo import Info
from ..observing import non_contiguous
from ..samples import EagerError, Sample, source_of
from .arguments import with_changed_arguments
from .recording import Call, tensor_text

# OpInfo's samples are random, so they never hit a tie, a zero or a threshold.
_INTEGERS = (0, 1, -1, 2, -3, 7)
_FINITE = (0.0, 1.0, -1.0, 0.5, -0.5, 2.5, 3.0, -3.0, 6.0)
_NOT_FINITE = (math.inf, -math.inf, math.nan)


def samples_for(
    mode: str, info: Info, calls: Sequence[Call], backward: bool, most_changed: int
) -> Iterator[Sample]:
    """The smallest first. `backward` is whether the samples have one."""

    def sample(call: Call, *more: Sequence[torch.Tensor], wrap: bool = False) -> Sample:
        source = _source(call.body, [call.inputs, *more], backward, wrap)
        return Sample(source, backward, mode == "dynamic", info.tolerance, info.is_arbitrary)

    def runs(candidate: Sample) -> bool:
        with suppress(EagerError):
            return bool(candidate.in_eager)
        return False

    def differ(call: Call, changed: Call) -> bool:
        with suppress(EagerError):
            return sample(call).differs_from(sample(changed))
        return False

    calls = [c for c in calls if not backward or any(x.requires_grad for x in c.inputs)]
    if mode in ("forward", "backward"):
        changed = islice(with_changed_arguments(calls, differ), most_changed)
        more = [*changed, *_at_edges(info, calls, backward)]
        yield from map(sample, sorted([*calls, *more], key=_size))
        return
    # One sample is enough for these: the most varied that has room for the difference.
    for call in sorted(calls, key=lambda call: -min(_room(call), 2)):
        if mode == "dynamic":
            fewer = [] if info.reads_memory or _has_indices(call, info) else [_shrunk(call)]
            candidates = [sample(call, *fewer), sample(call)]
        else:
            candidates = [sample(call, wrap=True)] if _room(call) and not info.reads_memory else []
        if found := next(filter(runs, candidates), None):
            yield found
            return


def _source(
    body: Sequence[str], calls: Sequence[Sequence[torch.Tensor]], backward: bool, wrap: bool
) -> str:
    def text(x: torch.Tensor) -> str:
        values = f"non_contiguous({tensor_text(x)})" if wrap else tensor_text(x)
        return values + ".requires_grad_()" * (backward and x.requires_grad)

    lines = [f"def f({', '.join(f'x{n}' for n in range(len(calls[0])))}):"]
    lines += [*(f"    {line}" for line in body), "", "return f, ["]
    for inputs in calls:
        lines += ["    [", *(f"        {text(x)}," for x in inputs), "    ],"]
    build = "def build():\n" + textwrap.indent("\n".join([*lines, "]"]), "    ")
    return f"{source_of(non_contiguous)}\n\n\n{build}" if wrap else build


def _size(call: Call) -> int:
    return sum(x.numel() for x in call.inputs)


def _room(call: Call) -> int:
    return max((sum(size > 1 for size in x.shape) for x in call.inputs if x.numel()), default=0)


def _has_indices(call: Call, info: Info) -> bool:
    """Not every kernel checks its indices, so tensors must not shrink under them."""
    return not info.is_elementwise and any(
        x.dtype in (torch.int64, torch.int32) for x in call.inputs
    )


def _shrunk(call: Call) -> list[torch.Tensor]:
    """Equal sizes stay equal, and a positive definite matrix stays so."""
    cut = (x[tuple(slice(n - 1 if n > 2 else n) for n in x.shape)] for x in call.inputs)
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in cut]


def _at_edges(info: Info, calls: Sequence[Call], backward: bool) -> Iterator[Call]:
    """Elementwise operators get each pair of special values, and reductions a NaN."""
    finite = backward or not info.takes_nan
    if info.is_elementwise:
        for call in list({call.body: call for call in reversed(calls)}.values())[-2:]:
            if len(call.inputs) in (1, 2):
                axes = [_edges(x, finite) for x in call.inputs]
                if len(axes) == 2 and info.divides and not axes[1].is_floating_point():
                    axes[1] = axes[1][axes[1] != 0]
                grid = (x.flatten().clone() for x in torch.meshgrid(*axes, indexing="ij"))
                pairs = zip(grid, call.inputs, strict=True)
                yield replace(
                    call, inputs=tuple(x.requires_grad_(y.requires_grad) for x, y in pairs)
                )
    elif info.is_reduction and not finite:
        for call in [c for c in calls if _room(c) and c.inputs[0].is_floating_point()][:1]:
            first = call.inputs[0].detach().clone(memory_format=torch.contiguous_format)
            first.view(-1)[first.numel() // 2] = math.nan
            yield replace(call, inputs=(first, *call.inputs[1:]))


def _edges(like: torch.Tensor, finite: bool) -> torch.Tensor:
    if like.is_floating_point() or like.is_complex():
        values: Sequence[float] = _FINITE if finite or like.is_complex() else _FINITE + _NOT_FINITE
    else:
        values = _INTEGERS if like.dtype.is_signed else (0, 1, 2, 7)
    return torch.tensor(values, device=like.device).to(like.dtype)
