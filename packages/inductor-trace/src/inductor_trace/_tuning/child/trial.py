"""One candidate in a process of its own: `python -m ...trial REQUEST REPLY`."""

from __future__ import annotations

import functools
import gc
import math
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter, perf_counter_ns

import torch
from msgspec.structs import replace

from ..._common.text import error_line
from ..._format import storage
from ..._recording.memory.allocations import Allocations, Event
from ..result import EAGER, Candidate, Reply, Request
from . import job as jobs
from .by_line import compare_lines
from .job import Sample
from .judge import UnsureError, difference
from .runner import Results, Runner
from .timing import against_eager

_ROUNDING = {16: 2.0**-8, 32: 2.0**-23, 64: 2.0**-52}


class Trial:
    def __init__(self, request: Request) -> None:
        self._request, self._path = request, Path(request.job)
        self._candidate = Candidate(name=request.name, code=request.code)
        jobs.apply_settings(self._path)

    def run(self) -> Reply:
        request = self._request
        if request.action == "lines":
            folder = Path(request.trace)
            lines = compare_lines(self._runner(), jobs.load(self._path), request.code, folder)
            return Reply(candidate=self._candidate, lines=lines)
        if request.action == "check draws":
            from torch._inductor import config

            config.fallback_random = True  # Compiled code then draws the numbers that eager draws.
            return Reply(candidate=self._checked(self._runner(), self._runner(request.code)))
        return self._timed()

    def _runner(self, code: str = "") -> Runner:
        return Runner(jobs.load(self._path), code)

    def _timed(self) -> Reply:
        job, eager = jobs.load(self._path), self._runner()
        samples, device = job.samples, jobs.device_of(job.model)
        drawing = [sample for sample in _to_check(samples) if _draws(eager, sample)]
        weights = sum(t.nbytes for t in (*job.model.parameters(), *job.model.buffers()))
        allocations, start = Allocations(), perf_counter()
        candidate = Runner(job, self._request.code)
        applying = perf_counter() - start
        # A dynamic shape or a recording can need a second call.
        firsts = [[candidate.time(sample) for sample in samples] for _ in range(2)]
        gc.collect()
        steady = perf_counter_ns()
        candidate.time(max(samples, key=lambda sample: (bool(sample.backward), sample.size)))
        peak = _peak(allocations.end(), device, steady)
        is_eager = self._request.name == EAGER
        is_random = bool(drawing) and not is_eager
        if is_eager:
            found = self._as_in_script(eager)
        else:
            found = self._candidate if is_random else self._checked(eager, candidate)
        timing = against_eager(
            eager, candidate, math.inf if found.problem else self._request.to_beat
        )
        extras = [a + b - 2 * later for a, b, later in zip(*firsts, timing.by_sample, strict=True)]
        # What the last new shape cost, each shape outside the sample will cost too.
        unsampled = max(min(extras[-2:]), 0) * (job.shapes - len(samples))
        first = 0 if is_eager else max(applying + sum(extras) + unsampled, 0)
        gain = timing.call_seconds * (timing.speedup - 1)
        found = replace(
            found,
            speedup=1.0 if is_eager else timing.speedup,
            speedup_range=None if is_eager else timing.speedup_range,
            call_us=timing.call_seconds * 1e6,
            p99_us=timing.p99_seconds * 1e6,
            first_calls_us=first * 1e6,
            break_even_calls=math.ceil(first / gain) if gain > 0 and not is_eager else None,
            peak_bytes=None if peak is None or "onnxruntime" in found.code else weights + peak,
        )
        return Reply(candidate=found, is_random=is_random)

    def _as_in_script(self, eager: Runner) -> Candidate:
        """The model has lost what the script patched outside it, which may change its results."""
        sample, there = eager.samples[0], torch.load(self._path.with_suffix(".outputs"))
        here = {name: value for name, value in eager.results(sample).items() if name in there}
        jittered = functools.partial(self._jittered, sample, bits := _bits(eager, sample))
        if problem := difference(here, there, bits, jittered, dtypes=True):
            problem = f"it computes different results outside your program: {problem}"
        return replace(self._candidate, correct=not problem, problem=problem)

    def _checked(self, eager: Runner, candidate: Runner) -> Candidate:
        lower = self._request.lower_precision
        for sample in _to_check(eager.samples):
            bits = 16 if lower else _bits(eager, sample)
            jittered = functools.partial(self._jittered, sample, bits)
            expected, actual = eager.results(sample), candidate.results(sample)
            try:
                if problem := difference(expected, actual, bits, jittered, dtypes=not lower):
                    return replace(self._candidate, correct=False, problem=f"wrong: {problem}")
            except UnsureError as error:
                return replace(self._candidate, problem=f"cannot be checked: {error}")
        return replace(self._candidate, correct=True)

    def _jittered(self, sample: Sample, bits: int, roundings: int) -> Results:
        job, generator = jobs.load(self._path), torch.Generator().manual_seed(roundings)
        for weight in job.model.parameters():
            if weight.is_floating_point():
                noise = torch.randn(weight.shape, generator=generator) * _ROUNDING[bits] * roundings
                weight.data = weight.data + weight.data * noise.to(weight)
        return Runner(job).results(sample)


def _to_check(samples: Sequence[Sample]) -> list[Sample]:
    """The smallest and the largest of each mode, since a compiler treats sizes differently."""
    groups: dict[object, list[Sample]] = {}
    for sample in sorted(samples, key=lambda it: it.size):
        groups.setdefault((sample.mode, bool(sample.backward)), []).append(sample)
    return [sample for group in groups.values() for sample in (group[0], *group[1:][-1:])]


def _draws(eager: Runner, sample: Sample) -> bool:
    """Whether the model draws random numbers. Those of `generate` are drawn in eager mode."""
    if sample.mode.method == "generate":
        eager.time(sample)
        return False
    one, other = eager.results(sample, seed=1), eager.results(sample, seed=2)
    return (
        difference(one, other, 64, lambda _: eager.results(sample, seed=1), dtypes=True) is not None
    )


def _bits(eager: Runner, sample: Sample) -> int:
    tensors = (*eager.model.parameters(), *jobs.tensors_in(sample.inputs))
    dtypes = [t.dtype for t in tensors if t.is_floating_point()]
    dtypes += [dtype for _, dtype in sample.mode.autocast]
    if jobs.device_of(eager.model) != "cpu":  # It may use TF32, or on an NPU HF32.
        uses_convolutions = any("Conv" in type(m).__name__ for m in eager.model.modules())
        if uses_convolutions or torch.get_float32_matmul_precision() != "highest":
            return 16
    return max(min((dtype.itemsize * 8 for dtype in dtypes), default=32), 16)


def _peak(events: Sequence[Event], device: str, since_ns: int) -> int | None:
    """The most that was allocated since the candidate was made, at any time after `since_ns`.

    None for a device whose allocator does not report to torch's profiler.
    """
    if not any(event.device.startswith(device) for event in events):
        return None
    live: dict[int, int] = {}
    total = peak = 0
    for event in events:
        if event.device.startswith(device):
            total += max(event.bytes, 0) - live.get(event.address, 0)
            live[event.address] = max(event.bytes, 0)
            peak = max(peak, total) if event.time_ns > since_ns else total
    return peak


def main() -> None:
    request = storage.read(Path(sys.argv[1]), Request)
    try:
        reply = Trial(request).run()
    except Exception as error:
        traceback.print_exc()
        problem = f"failed: {error_line(error)}"
        reply = Reply(candidate=Candidate(name=request.name, code=request.code, problem=problem))
    storage.write(Path(sys.argv[2]), reply)


if __name__ == "__main__":
    main()
