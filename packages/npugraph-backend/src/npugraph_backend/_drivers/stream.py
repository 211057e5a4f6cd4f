"""What CUDA and the NPU have in common: graphs captured from a stream.

Recordings share one memory pool, so a replay may overwrite what another has left there. That is
safe because each call takes its outputs away before the next begins, which one lock ensures.
"""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._analysis.layouts import is_recordable
from .._analysis.piece import Boxed
from .._analysis.recordable import located, skip_for
from .._analysis.source import frame_of_error
from .._common.text import error_line
from .._options import Options
from .._report import Kind, Skip
from .._torch import inductor
from .._torch.attention import with_seeds_on_device
from .._torch.basics import Operator, normal_tensors, storage_id
from .base import Attempt, Driver, Recording, Work
from .observer import DeviceObserver
from .staging import Inputs, Outputs


class _Pool:
    """Lives as long as its recordings: a device refuses the handle of a pool that has ended."""

    def __init__(self, handle: Any) -> None:
        self.handle, self.nbytes = handle, 0


class StreamDriver(Driver):
    def __init__(self, device: torch.device, api: Any) -> None:
        super().__init__(device)
        self.api = api
        self.lock = threading.RLock()
        self.uses_trees = False
        self._side_stream: Any = None
        self._last_stream: Any = None
        self._pool: weakref.ref[_Pool] | None = None

    @abstractmethod
    def new_graph(self) -> Any: ...

    @abstractmethod
    def tree_function(self, *args: Any, **kwargs: Any) -> Boxed: ...

    def warming_up(self, options: Options) -> AbstractContextManager[Any]:
        return nullcontext()

    def capturing(self, graph: Any, work: Work) -> AbstractContextManager[Any]:
        return nullcontext()

    def abandon(self, pool: Any) -> None:
        """Clean up after a capture into `pool` that could not be ended."""

    def launch(self, graph: Any, work: Work, args: list[Any]) -> None:
        graph.replay()

    def refusal(self) -> Skip | None:
        """Why this process can capture nothing, if that is so."""
        return None

    def explain(self, error: Exception) -> Skip:
        return skip_for("failed", f"the capture failed with {error_line(error).rstrip('.')}")

    def is_capturing(self) -> bool:
        return bool(self.api.is_current_stream_capturing())

    def replacement_for(self, op: Operator) -> Callable[..., Any] | None:
        return with_seeds_on_device(op, self.is_capturing)

    def reset(self) -> None:
        self._pool = None

    def order_streams(self) -> None:
        """The lock orders the calls on the host. This orders them on the device."""
        stream = self.api.current_stream(self.device)
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def record(self, work: Work, args: list[Any], options: Options, kind: Kind) -> Attempt:
        if skip := self.refusal():
            return Attempt(work.run(args), None, skip)
        # Autograd keeps a training graph's outputs for longer than any step.
        static_outputs = not options.copy_outputs and kind == "inference"
        with self.lock, self.api.device(self.device):
            self.order_streams()
            outputs, work, skip = self._warm_up(work, args, options)
            try:
                with normal_tensors():
                    attempt = Attempt(
                        outputs, None if skip else self._capture(work, args, static_outputs), skip
                    )
            except Exception as error:
                self._recover()
                skip = located(self.explain(error), frame_of_error(error.__traceback__))
                attempt = Attempt(outputs, None, skip, work.running)
        args.clear()
        return attempt

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        if self._side_stream is None:
            self._side_stream = self.api.Stream(self.device)
        side, current = self._side_stream, self.api.current_stream(self.device)
        side.wait_stream(current)
        try:
            with self.api.stream(side):
                yield
        finally:
            current.wait_stream(side)

    def _warm_up(
        self, work: Work, args: list[Any], options: Options
    ) -> tuple[Sequence[Any], Work, Skip | None]:
        """Run the call. For an opaque function this also shows what it writes to and calls."""
        with self._on_side_stream(), self.warming_up(options):
            if work.piece:
                return work.run(list(args)), work, None
            observer = DeviceObserver(work, accelerated=self.device.type != "cpu")
            outputs = observer.run(list(args))
        if not all(map(is_recordable, outputs)):
            observer.refuse(skip_for("incompatible", "an output is neither tensor nor number"))
        written = work.written.union(
            i
            for i, arg in enumerate(args)
            if isinstance(arg, Tensor) and storage_id(arg) in observer.written_storages
        )
        work = replace(work, written=written, addresses_storage=observer.addresses_storage)
        return outputs, work, observer.skip

    def _capture(self, work: Work, args: list[Any], static_outputs: bool) -> Recording:
        if work.piece:
            work.piece.running = None
        inputs = Inputs(work, args, self.device)
        inputs.copy_in(args)
        staged = inputs.staged(args)
        # Static outputs need a pool of their own, where no other graph writes.
        pool = None if static_outputs or self._pool is None else self._pool()
        if pool is None:
            pool = _Pool(self.api.graph_pool_handle())
            self._pool = self._pool if static_outputs else weakref.ref(pool)
        graph, reserved = self.new_graph(), self.api.memory_reserved(self.device)
        with self.capturing(graph, work), self._captured_by(graph, pool.handle):
            outputs = work.run_node_by_node(list(staged))
        pool.nbytes += max(0, self.api.memory_reserved(self.device) - reserved)
        return _GraphRecording(
            self,
            work,
            graph,
            pool,
            inputs,
            Outputs(outputs, staged, static_outputs),
            static_outputs,
        )

    @contextmanager
    def _captured_by(self, graph: Any, pool: Any) -> Iterator[None]:
        # Not `api.graph(...)`, which leaves the stream switched when a capture fails.
        self.api.synchronize(self.device)
        collecting = gc.isenabled()
        gc.disable()  # To free another graph now would spoil the capture.
        try:
            with self._on_side_stream(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Graph is empty")  # A piece of views alone.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    yield
                except BaseException:
                    with suppress(RuntimeError):  # It would only repeat the first error.
                        self._end_capture(graph, pool)
                    raise
                self._end_capture(graph, pool)
        finally:
            if collecting:
                gc.enable()

    def _end_capture(self, graph: Any, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self.abandon(pool)
            raise

    def _recover(self) -> None:
        """A failed capture can leave its pool open, and the random generator in capture mode."""
        self._pool = self._side_stream = None
        # A capture that ends well takes the generator out of that mode.
        with (
            suppress(RuntimeError),
            self._captured_by(self.new_graph(), self.api.graph_pool_handle()),
        ):
            pass

    def trees(self, work: Work, args: list[Any], kind: Kind) -> Boxed | None:
        if work.lengths:
            return None  # The manager would freeze them.
        self.uses_trees = True
        return self.tree_function(
            work.run,
            list(args),
            sorted(work.static),
            device_index=self.device.index,
            is_backward=kind == "backward",
            is_inference=kind == "inference",
            stack_traces=[getattr(node, "stack_trace", None) for node in work.piece.outputs]
            if work.piece
            else None,
            placeholders=tuple(inductor.placeholder(f"input {i}") for i in range(len(args))),
            mutated_input_idxs=tuple(sorted(work.written)),
        )


class _GraphRecording(Recording):
    def __init__(
        self,
        driver: StreamDriver,
        work: Work,
        graph: Any,
        pool: _Pool,
        inputs: Inputs,
        outputs: Outputs,
        static_outputs: bool,
    ) -> None:
        self._driver, self._work, self._graph, self._pool = driver, work, graph, pool
        self._inputs, self._outputs, self._static_outputs = inputs, outputs, static_outputs
        self._used_in_step = 0
        self.engine = driver.name
        self.own_bytes = inputs.nbytes + (pool.nbytes if static_outputs else 0)
        self.shared_bytes = 0 if static_outputs else pool.nbytes

    def lost_inputs(self) -> set[int]:
        return self._inputs.lost()

    def replay(self, args: list[Any]) -> Sequence[Any] | None:  # type: ignore[override]
        driver = self._driver
        if not self._inputs.fit(args) or driver.is_capturing():
            return None
        with driver.lock, torch.no_grad():
            if self._static_outputs and driver.step:
                if self._used_in_step == driver.step:
                    return None  # Its outputs are in use, so this call needs another recording.
                self._used_in_step = driver.step
            driver.order_streams()
            self._inputs.copy_in(args)
            driver.launch(self._graph, self._work, args)
            self._inputs.write_back(args)
            results = self._outputs.copy_out(args)
        args.clear()
        return results
