"""What one process has recorded so far. Nothing here may raise into the user's compile."""

from __future__ import annotations

import cProfile
import io
import platform
import pstats
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from .._common.files import replacing, write_atomic
from .._common.text import error_line
from .._format.folder import Options
from .._format.gaps import in_graph
from .._format.graph_files import GraphData, artifact_files, with_caller
from .._format.model import Frame, Gap, Graph, Process
from .._format.times import Memory, RunTime
from .._format.writer import Writer
from .._parsing.compiles import Compiles, Context
from .._parsing.phases import RECORDING, PhaseClock

_UNKNOWN_CALLER = Frame("<torch.nn>", 0, "")


@dataclass
class Activity:
    """One period of compiling on one thread: a frame, or its backward later on."""

    context: Context | None
    clock: PhaseClock
    logs: dict[str, list[str]] = field(default_factory=dict)
    folder: Path | None = None
    """The folder of its latest graph."""
    written_logs: dict[str, list[str]] = field(default_factory=dict)
    profiler: cProfile.Profile | None = None
    loaded: dict[str, str] = field(default_factory=dict)
    """Cache key to graph id."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.activities: list[Activity] = []


class Session:
    def __init__(
        self,
        folder: Path,
        options: Options,
        torch_version: str,
        rank_and_size: Callable[[], tuple[int | None, int | None]],
        on_compiling: Callable[[bool], None],
    ) -> None:
        """`rank_and_size` returns this process's rank and the world size, where they are known.

        `on_compiling` is told when a thread begins to compile, and when it has ended.
        """
        self._on_compiling = on_compiling
        self._compiling_thread: int | None = None
        self.options = options
        self._folder, self._torch_version, self._rank_and_size = (
            folder,
            torch_version,
            rank_and_size,
        )
        self._compiles = Compiles()
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._writer: Writer | None = None
        self._unwritten: dict[Gap, None] = {}

    @property
    def activity(self) -> Activity | None:
        return self._thread.activities[-1] if self._thread.activities else None

    @property
    def context(self) -> Context | None:
        return self.activity.context if self.activity else None

    @property
    def writer(self) -> Writer:
        """Made on first use, so that a process which compiles nothing leaves nothing."""
        with self._lock:
            if self._writer is None:
                sources = "sources" not in self.options.skip
                rank, ranks = self._rank_and_size()
                process = Process(name="", rank=0, world_size=ranks, torch=self._torch_version)
                process.python = platform.python_version()
                self._writer = Writer(self._folder, process, rank, sources=sources, live=True)
            return self._writer

    def gap(self, part: str, reason: str) -> None:
        try:
            with self._lock:
                self.writer.add_gap(Gap(part, reason))
        except Exception as error:
            if not self._unwritten:
                print(f"inductor-trace: cannot write to {self._folder}: {error}", file=sys.stderr)
            self._unwritten[Gap(part, reason)] = None

    def flush(self) -> None:
        """Try again to store the gaps that could not be written, as when the disk was full."""
        if self._unwritten:
            with self._lock, suppress(Exception):
                for gap in self._unwritten:
                    self.writer.add_gap(gap)
                self.writer.write_process()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    @contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """Turn an error into a gap of the trace."""
        try:
            yield
        except Exception as error:
            self.gap(part, error_line(error))

    @contextmanager
    def work(self, part: str) -> Iterator[None]:
        """`guard`, for work long enough that it should not count as the compiler's."""
        clock = self.activity.clock if self.activity else PhaseClock({}, [])
        clock.begin(RECORDING, time.time())
        try:
            with self.guard(part):
                yield
        finally:
            clock.end(RECORDING, time.time())

    def begin_span(self, name: str, frame_id: str | None, now: float) -> None:
        # The threads that build a compile's kernels have spans too, and start no compile.
        if self.activity is None and self._compiling_thread is None:
            self._compiling_thread = threading.get_ident()
            self._on_compiling(True)
        # Dynamo can start on another frame in the middle of a compile.
        if self.activity is None or (name == "dynamo" and self.activity.clock.running):
            with self._lock:
                context = self._compiles.for_span(name, frame_id, now)
            self._begin_activity(context)
        assert self.activity is not None
        self.activity.clock.begin(name, now)

    def end_span(self, name: str, now: float) -> None:
        if (activity := self.activity) is None:
            return
        activity.clock.end(name, now)
        if not activity.clock.running:
            self._thread.activities.pop()
            try:
                self._end_activity(activity)
            finally:
                if self.activity is None and self._compiling_thread == threading.get_ident():
                    self._compiling_thread = None
                    self._on_compiling(False)

    def save_compile(self, context: Context) -> None:
        with self._lock:
            self.writer.write_compile(context.compile)

    def save_measured(self, measured: RunTime | Memory) -> None:
        with self._lock:
            self.writer.write_measured(measured)

    def log(self, file: str, line: str) -> None:
        if self.activity:
            self.activity.logs.setdefault(file, []).append(line)

    def add_graph(self, data: GraphData, cache_key: str | None = None) -> Graph:
        """Write a graph's folder. `cache_key` is given for a graph that came from the cache."""
        activity = self.activity or Activity(None, PhaseClock({}, []))
        if cache_key in activity.loaded:
            # AOTAutograd loads the forward, finds no backward, and then loads the forward again.
            return replace(data.graph, id=activity.loaded[cache_key])
        with self._lock:
            context = activity.context or self._adopt(self._compiles.direct(time.time()))
            compile = context.compile
            compile.finished = compile.finished or activity.context is None
            graph = replace(
                with_caller(data.graph, context.root_variable, context.caller or _UNKNOWN_CALLER),
                id=self._compiles.unique(f"{compile.id}-{data.graph.kind}"),
                rank=compile.rank,
                compile_id=compile.id,
                root_module=compile.module,
                cached=cache_key is not None,
            )
            files = artifact_files(graph, data, context.pre_grad_graph, self.options.skip)
            self.writer.write_graph(graph, files)
            compile.graphs.append(graph.id)
            self.save_compile(context)
        for gap in data.gaps:
            self.gap(in_graph(gap.part, graph.id), gap.reason)
        if cache_key is not None:
            activity.loaded[cache_key] = graph.id
        activity.folder, activity.written_logs = self.writer.graph_folder(graph.id), {}
        self._write_logs(activity, activity.folder)
        return graph

    def _adopt(self, context: Context) -> Context:
        compile = context.compile
        if not compile.id.startswith(self.writer.prefix):
            compile.id = self.writer.prefix + compile.id
        compile.rank = self._rank_and_size()[0] or 0
        return context

    def _begin_activity(self, context: Context | None) -> None:
        activity = Activity(context, context.clock() if context else PhaseClock({}, []))
        self._thread.activities.append(activity)
        if context is None:
            return
        self._adopt(context).compile.finished = False
        self.save_compile(context)
        if self.options.cprofile and len(self._thread.activities) == 1:
            with self.guard("cProfile"):
                if sys.getprofile() is not None:
                    raise RuntimeError("another Python profiler is running")
                # From Python 3.12, calls into C can unbalance its stack, which loses the callers.
                profiler = cProfile.Profile(builtins=sys.version_info < (3, 12))
                profiler.enable()
                activity.profiler = profiler

    def _end_activity(self, activity: Activity) -> None:
        if activity.profiler:
            activity.profiler.disable()
        if activity.context is None:
            return
        compile = activity.context.compile
        compile.finished = True
        self.save_compile(activity.context)
        self.writer.write_timeline(compile.id, activity.context.spans)
        folder = activity.folder or self.writer.compile_folder(compile.id)
        self._write_logs(activity, folder)
        if activity.profiler:
            _write_profile(activity.profiler, folder)

    def _write_logs(self, activity: Activity, folder: Path) -> None:
        for name, lines in activity.logs.items():
            written = activity.written_logs.setdefault(name, [])
            written += lines
            write_atomic(folder / name, "\n".join(written) + "\n")
        activity.logs = {}


def _write_profile(profiler: cProfile.Profile, folder: Path) -> None:
    text = io.StringIO()
    stats = pstats.Stats(profiler, stream=text)
    with replacing(folder / "compile.prof") as temporary:
        stats.dump_stats(temporary)
    stats.sort_stats("cumulative").print_stats(80)
    write_atomic(folder / "compile.stats", text.getvalue())
