"""Measures contenders in forks of one warmed process, each with an empty compiler cache.

Forks share the weights and Inductor's one-off set-up, and nothing that a contender compiles.
Times are CPU times, the C++ compiler's included, and steady calls take turns.
"""

from __future__ import annotations

import ctypes
import itertools
import multiprocessing
import os
import platform
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers

from .cases import CONTENDERS, WORKLOADS, Step

_TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Result:
    """`error` is the worst relative error of an output or gradient; `rounds` are steady times."""

    compile_seconds: float
    cxx_seconds: float
    error: float
    weight_bytes: int
    working_bytes: int
    rounds: list[float]


def warm_up(cache: Path) -> None:
    """Pay for imports, instruction-set probes, headers and pattern tables on an unrelated model."""
    torch.set_num_threads(1)
    _keep_freed_memory()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    transformers.logging.set_verbosity_error()
    weight = torch.randn(24, 24, requires_grad=True)
    for cpp_wrapper in (False, True):
        options: dict[str, Any] = {"cpp_wrapper": cpp_wrapper}
        function = torch.compile(
            lambda x: (x @ weight).softmax(-1).sum(0).tanh(), dynamic=True, options=options
        )
        function(torch.randn(5, 24)).sum().backward()
        with torch.no_grad():
            function(torch.randn(5, 24))
        torch.compiler.reset()


def _keep_freed_memory() -> None:
    """Whether glibc returns a step's gradients to the system depends on what lies above them.

    A contender for which it does pays page faults for all of them in every step, by chance.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def compare(
    model: Any,
    workload: str,
    contenders: Sequence[str],
    rounds: int,
    cache: Path,
    progress: Callable[[str], None],
) -> dict[str, Result | str]:
    """Each contender's result, or the error that stopped it."""
    expected = WORKLOADS[workload](model)()
    context = multiprocessing.get_context("fork")
    results: dict[str, Result | str] = {}
    pipes, processes = {}, []
    try:
        for name in contenders:
            progress(name)
            pipes[name], far_end = context.Pipe()
            arguments = far_end, model, workload, name, expected, cache / name
            processes.append(context.Process(target=_serve, args=arguments))
            processes[-1].start()
            far_end.close()
            try:
                results[name] = pipes[name].recv()
            except EOFError:
                results[name] = "the process died"
        working = [(pipes[name], r) for name, r in results.items() if isinstance(r, Result)]
        for turn in range(rounds):
            for pipe, result in working[:: 1 if turn % 2 else -1]:
                pipe.send(None)
                result.rounds.append(pipe.recv())
    finally:
        for process in processes:
            process.terminate()
            process.join()
    return results


def steady_ratio(result: Result, base: Result) -> float:
    """The median over rounds, so that a change in the machine's load touches both sides."""
    return statistics.median(a / b for a, b in zip(result.rounds, base.rounds, strict=True))


def _serve(
    pipe: Connection,
    model: Any,
    workload: str,
    contender: str,
    expected: list[torch.Tensor],
    cache: Path,
) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    try:
        start = time.process_time()
        step = WORKLOADS[workload](CONTENDERS[contender](model))
        step()
        step()
        two_calls = time.process_time() - start
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        cxx = children.ru_utime + children.ru_stime
        error = max(itertools.starmap(_relative_error, zip(step(), expected, strict=True)))
        steady = _time(step, 1)
        seconds = max(0, two_calls - 2 * steady) + cxx
        weights = sum(parameter.nbytes for parameter in model.parameters())
        pipe.send(Result(seconds, cxx, error, weights, _peak_bytes(step), []))
    except Exception as failure:
        pipe.send(f"{type(failure).__name__}: {failure}".splitlines()[0])
        return
    calls = max(1, round(_TURN_SECONDS / steady))
    while True:
        pipe.recv()
        if calls > 1:
            step()  # The others have had the processor's caches since the last turn.
        pipe.send(_time(step, calls))


def _time(step: Step, calls: int) -> float:
    start = time.process_time()
    for _ in range(calls):
        step()
    return (time.process_time() - start) / calls


def _relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm())


def _peak_bytes(step: Step) -> int:
    """The most bytes of tensors that one call holds at a time, by the allocator's own events."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))
