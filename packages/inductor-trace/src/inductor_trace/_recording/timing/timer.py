"""Time each kernel call in the program's own runs.

A call from a Python wrapper on the CPU has ended when it returns, so a clock around it is enough.
On an accelerator, and inside a C++ wrapper, each call gets a range that torch's profiler times.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter_ns, thread_time_ns
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from ..._format.gaps import Missing
from ..._format.graph_files import GraphData
from ..._format.model import Graph
from ..._format.times import Peaks
from ..patches import Patches
from ..session import Session
from . import peaks
from .account import Account
from .cpp_ranges import RANGE_PREFIX
from .probes import add_probes
from .tally import Tally

# The profiler takes milliseconds to start and to read, so it times only this many runs of a graph.
PROFILED_RUNS = 20
_PYTHON_RANGES = f"{RANGE_PREFIX}python:"
_PART = Missing.TIMES.part()

Samples = list[tuple[int, float]]
Probe = Callable[[int], AbstractContextManager[Any]]


class _Stopwatch:
    __slots__ = ("_call", "_samples", "_start")

    def __init__(self, samples: Samples, call: int) -> None:
        self._samples, self._call = samples, call

    def __enter__(self) -> None:
        self._start = perf_counter_ns()

    def __exit__(self, *_: object) -> None:
        end = perf_counter_ns()
        self._samples.append((self._call, (end - self._start) / 1e3))


class _OnCpu:
    """Measures the share of a block in which its thread had a core."""

    def __enter__(self) -> _OnCpu:
        self._wall, self._cpu = perf_counter_ns(), thread_time_ns()
        return self

    def __exit__(self, *_: object) -> None:
        cpu = thread_time_ns() - self._cpu
        self.share = min(cpu / (perf_counter_ns() - self._wall or 1), 1.0)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.probe: Probe = nullcontext


# Two graphs with the same code can share a module, so a probe must ask which one is running.
_running = _Thread()


def _probe(call: int) -> AbstractContextManager[Any]:
    return _running.probe(call)


@contextmanager
def _probing(probe: Probe) -> Iterator[None]:
    outer, _running.probe = _running.probe, probe
    try:
        yield
    finally:
        _running.probe = outer


class _Package:
    """A loaded AOTInductor package. Which graph it holds shows in its first timed run."""

    runs = 0
    tally: Tally | None = None


class Timer:
    def __init__(self, session: Session, account: Account) -> None:
        self._session, self._account = session, account
        self._tallies: dict[str, Tally] = {}
        self._graphs: dict[int, tuple[weakref.ref[Any], Tally]] = {}
        self._packages: weakref.WeakKeyDictionary[Any, _Package] = weakref.WeakKeyDictionary()
        self._peaks: dict[str, Peaks] = {}

    def watch(self, compiled: Any, graph: Graph, data: GraphData, patches: Patches) -> None:
        """Prepare to time `compiled`, which Inductor has just built or loaded."""
        tally = self._tallies.setdefault(graph.id, Tally(graph, data))
        if graph.aot:
            return
        self._graphs[id(compiled)] = weakref.ref(compiled), tally
        if graph.calls and data.range_prefix is None:
            lines = {call.code_line: number for number, call in enumerate(graph.calls)}
            namespace = compiled.current_callable.__globals__
            patches.on_undo(add_probes(namespace, compiled.source_code, lines, _probe))

    def run_graph(self, call: Callable[..., Any], compiled: Any, inputs: list[Any]) -> Any:
        with self._account.span("profiling"):
            return self._run_graph(call, compiled, inputs)

    def run_package(
        self, call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._account.span("profiling"):
            self._account.note_compiled_call(sys._getframe(), args, kwargs)
            return self._run_package(call, model, args, kwargs)

    def _run_graph(self, call: Callable[..., Any], compiled: Any, inputs: list[Any]) -> Any:
        graph = self._account.span("kernels")
        known, tally = self._graphs.get(id(compiled), (None, None))
        if known is None or tally is None or id(known()) != id(compiled):
            self._session.gap(_PART, "a graph ran that was compiled before recording began")
            with graph:
                return call(compiled, inputs)
        sizes = self._sizes(tally, inputs)
        devices = {device for device in tally.devices if not _is_on_host(device)}
        samples: Samples | None
        on_cpu = _OnCpu()
        if _has_clocks(tally):
            clocked: Samples = []
            samples = clocked
            with _probing(lambda number: _Stopwatch(clocked, number)), on_cpu, graph:
                result = call(compiled, inputs)
            graph.keep_only(sum(time for _, time in clocked))
        elif devices and compiled.fx_kwargs.get("cudagraphs"):
            reason = "CUDA graphs replay all its kernels at once; compile without them to time it"
            self._session.gap(f"{_PART} of {tally.graph_id}", reason)
            with graph:
                return call(compiled, inputs)
        else:
            with self._profiled(tally.runs, next(iter(devices), None)) as events, on_cpu, graph:
                result = call(compiled, inputs)
            samples = _samples(events, tally)
        self._count(tally, samples, sizes, 1 if devices else on_cpu.share)
        return result

    def _run_package(
        self, call: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        package = self._packages.setdefault(model, _Package())
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        device = next((t.device.type for t in tensors if t.device.type != "cpu"), None)
        graph = self._account.span("kernels")
        with self._profiled(package.runs, device) as events, _OnCpu() as on_cpu, graph:
            result = call(model, *args, **kwargs)
        package.runs += 1
        with self._session.guard(_PART):
            if package.tally is None and events:
                package.tally = self._identify(events)
            if package.tally:
                sizes = self._sizes(package.tally, _package_inputs(model, args, kwargs))
                samples = _samples(events, package.tally)
                self._count(package.tally, samples, sizes, 1 if device else on_cpu.share)
        return result

    def flush(self) -> None:
        timed = [tally for tally in self._tallies.values() if tally.timed]
        for device in {device or "cpu" for tally in timed for device in tally.devices}:
            with self._session.guard(f"the peak rates of {device}"):
                if found := peaks.measure(device):
                    self._peaks[device] = found
        for tally in timed:
            self._save(tally)

    def _identify(self, events: list[Any]) -> Tally | None:
        for tally in self._tallies.values():
            if tally.range_prefix and _samples(events, tally):
                if tally.runs == 0:
                    tally.add(None, ())  # The package's first run.
                return tally
        self._session.gap(_PART, "an AOTInductor package ran that this process had not compiled")
        return None

    @contextmanager
    def _profiled(self, earlier_runs: int, device: str | None) -> Iterator[list[Any]]:
        """Afterwards the list holds the profiler's events, if this is a run to time."""
        events: list[Any] = []
        profile = None
        if 0 < earlier_runs <= PROFILED_RUNS:
            with self._session.guard(_PART):
                if self._session.options.memory:
                    raise RuntimeError("--memory needs torch's profiler too; record them apart")
                if torch.autograd._profiler_enabled():
                    raise RuntimeError("some runs were left to the program's own profiler")
                # Kineto reads this when first used, and else prints two lines for each run.
                with mock.patch.dict(os.environ, {"KINETO_LOG_LEVEL": "6", **os.environ}):
                    profile = torch.autograd.profiler.profile(use_device=device, use_kineto=True)
                    profile = profile.__enter__()
        if profile is None:
            yield events
            return
        ranged = torch._C._profiler._RecordFunctionFast
        try:
            with _probing(lambda number: ranged(f"{_PYTHON_RANGES}{number}")):
                yield events
        finally:
            with self._session.guard(_PART):
                profile.__exit__(None, None, None)
                events += profile.function_events

    def _sizes(self, tally: Tally, inputs: list[Any]) -> tuple[int, ...] | None:
        with self._session.guard(f"{_PART} of {tally.graph_id}"):
            return tally.sizes_of(inputs)
        return None

    def _count(
        self, tally: Tally, samples: Samples | None, sizes: tuple[int, ...] | None, on_cpu: float
    ) -> None:
        on_device = [time for call, time in samples or () if not _is_on_host(tally.devices[call])]
        if on_device and not any(on_device):
            device = next(device for device in tally.devices if not _is_on_host(device))
            reason = f"torch's profiler gives no times for kernels on {device}"
            self._session.gap(f"{_PART} of {tally.graph_id}", reason)
            samples = None
        if sizes is not None:
            tally.add(samples, sizes, on_cpu)
            if tally.due:
                self._save(tally)

    def _save(self, tally: Tally) -> None:
        with self._session.guard(_PART):
            self._session.writer.write_times(tally.graph_id, tally.take_times(self._peaks))


def _is_on_host(device: str | None) -> bool:
    return device in (None, "cpu")


def _has_clocks(tally: Tally) -> bool:
    return tally.range_prefix is None and all(map(_is_on_host, tally.devices))


def _samples(events: list[Any], tally: Tally) -> Samples | None:
    prefix = tally.range_prefix or _PYTHON_RANGES
    samples = []
    for event in events:
        # The profiler repeats some ranges on the device's own timeline.
        if event.name.startswith(prefix) and event.device_type == torch.autograd.DeviceType.CPU:
            call = int(event.name.removeprefix(prefix))
            on_host = _is_on_host(tally.devices[call])
            samples.append((call, event.cpu_time_total if on_host else event.device_time_total))
    return samples or None


def _package_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors in the order that the package takes them."""
    if len(kwargs) > 1:
        from torch.export._tree_utils import reorder_kwargs

        kwargs = reorder_kwargs(kwargs, pytree.treespec_loads(model.loader.get_call_spec()[0]))
    return [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
