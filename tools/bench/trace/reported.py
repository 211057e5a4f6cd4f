"""Ten graph breaks and recompiles, each written anew from a public report.

Each function runs the program as reported, or if `fixed` with the remedy that the trace gives.
"""

from __future__ import annotations

import logging
import threading
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

X, LOG, LOCK = torch.arange(16.0).view(4, 4), logging.getLogger(__name__), threading.RLock()
PROGRAMS: dict[str, tuple[Callable[[bool], object], str]] = {}


def follows(words: str) -> Callable[[Callable[[bool], object]], object]:
    """`words` are those of the remedy that the program follows."""
    return lambda program: PROGRAMS.setdefault(program.__name__, (program, words))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend="aot_eager")


@follows("is_compiling")
def warning_about_a_default(fixed: bool) -> None:
    def pad(x: Tensor, value: float | None = None) -> Tensor:
        x = x.relu()
        if value is None and not (fixed and torch.compiler.is_compiling()):
            LOG.warning("Padding with 0")
        return nn.functional.pad(x, (0, 1), value=value)

    compiled(pad)(X)


@follows("capture_scalar_outputs")
def tokens_split_among_experts(fixed: bool) -> None:
    def experts(x: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([part @ X for part in x.relu().split(counts.tolist())])

    with torch._dynamo.config.patch(capture_scalar_outputs=fixed):
        compiled(experts)(X, torch.tensor([1, 3]))


@follows("capture_scalar_outputs")
def box_size_as_int(fixed: bool) -> None:
    def paste(mask: Tensor, box: Tensor) -> Tensor:
        return mask.sigmoid() * int(box[2] - box[0])

    with torch._dynamo.config.patch(capture_scalar_outputs=fixed):
        for left in range(3):
            compiled(paste)(X, torch.tensor([left, 0, 9, 9]))


@follows("torch.where")
def numpy_condition_in_a_loop(fixed: bool) -> None:
    def relax(x: Tensor) -> Tensor:
        for _ in range(3):
            single = np.count_nonzero(x.numpy()) == 1
            if fixed:
                x = torch.where(torch.as_tensor(single), x, x / 2)
            elif not single:
                x = x / 2
        return x

    compiled(relax)(X)


def checksum(x: Tensor) -> Tensor:
    return torch.tensor(zlib.crc32(x.numpy().data))


@follows("custom_op")
def function_of_a_c_extension(fixed: bool) -> None:
    call: Any = checksum
    if fixed:
        call = torch.library.custom_op("reported::checksum", checksum, mutates_args=())
        call.register_fake(lambda x: x.new_empty((), dtype=torch.int64))
    compiled(lambda x: x + call(x * 2))(X)


@follows("around the compiled")
def lock_in_a_step(fixed: bool) -> None:
    def step(x: Tensor) -> Tensor:
        x = x * 2
        if not fixed:
            LOCK.acquire()
            LOCK.release()
        return x + 1

    with LOCK:
        compiled(step)(X)


@follows("is_compiling")
def check_for_an_inference_tensor(fixed: bool) -> None:
    def rotate(x: Tensor, table: Tensor) -> Tensor:
        x = x * 2
        if not (fixed and torch.compiler.is_compiling()) and table.is_inference():
            table = table.clone()
        return x * table

    compiled(rotate)(X, X.cos())


@follows("outside the function")
def list_that_grows(fixed: bool) -> None:
    def decode(x: Tensor, alignments: list[Tensor]) -> Tensor:
        x = x.softmax(0)
        if not fixed:
            alignments += [x]
        return x

    step, kept = compiled(decode), [X]
    for _ in range(4):
        x = step(X, kept)
        kept += [x] * fixed


@follows("force_parameter_static_shapes")
def update_of_each_parameter(fixed: bool) -> None:
    def update(weight: Tensor) -> Tensor:
        return weight / weight.square().sum().sqrt()

    step = compiled(update)
    weights = [nn.Parameter(torch.ones(4, columns)) for columns in (5, 6, 7, 8)]
    with torch._dynamo.config.patch(force_parameter_static_shapes=not fixed), torch.no_grad():
        if fixed:
            torch._dynamo.maybe_mark_dynamic(weights[0], 1)
        for weight in weights:
            step(weight)


@follows("maybe_mark_dynamic")
def smaller_last_batch(fixed: bool) -> None:
    model, batches = compiled(nn.Sequential(nn.Linear(4, 4))), torch.ones(11, 4).split(4)
    if fixed:
        torch._dynamo.maybe_mark_dynamic(batches[0], 0)
    for batch in batches:
        model(batch)
