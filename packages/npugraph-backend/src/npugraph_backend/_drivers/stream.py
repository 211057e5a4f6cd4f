"""What CUDA and the NPU have in common: graphs captured from a stream.

Recordings share memory pools, so a replay may overwrite what another has left there. That is
safe because each call takes its outputs away before the next begins, which one lock ensures.
"""

from __future__ import annotations

import gc
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._analysis.layouts import is_recordable
from .._analysis.piece import Boxed
from .._analysis.recordable import located, skip_for, tensors_in
from .._analysis.source import frame_of_error
from .._common.text import error_line
from .._options import Options
from .._report import Kind, Skip
from .._torch import inductor
from .._torch.attention import with_seeds_on_device
from .._torch.basics import Operator, normal_tensors, storage_id
from .._torch.memory import has_saved_tensor_hooks
from .base import Attempt, Driver, Recording, Work
from .observer import DeviceObserver
from .pools import Pool, Pools
from .staging import Inputs, Outputs


class StreamDriver(Driver):
    def __init__(self, device: torch.device, api: Any) -> None:
        super().__init__(device)
        self.api = api
        self.lock = threading.RLock()
        self.uses_trees = False
        self._side_stream: Any = None
        self._last_stream: Any = None
        self.pools = Pools(lambda: self.api.graph_pool_handle())

    @abstractmethod
    def new_graph(self) -> Any: ...

    @abstractmethod
    def tree_function(self, *args: Any, **kwargs: Any) -> Boxed: ...

    @abstractmethod
    def storage_at(self, tensor: Tensor) -> UntypedStorage:
        """A storage that does not own the memory of `tensor`."""

    @abstractmethod
    def tensor_in(self, storage: UntypedStorage, like: Tensor) -> Tensor: ...

    def is_strided(self, tensor: Tensor) -> bool:
        """Whether its sizes and strides tell where each element lies."""
        return True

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
        self.pools.forget()

    def order_streams(self) -> None:
        """The lock orders the calls on the host. This orders them on the device."""
        stream = self.api.current_stream(self.device)
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def record(self, work: Work, args: list[Any], options: Options, kind: Kind) -> Attempt:
        if skip := self.refusal():
            return Attempt(work.run(args), None, skip)
        with self.lock, self.api.device(self.device):
            self.order_streams()
            outputs, work, skip = self._warm_up(work, args, options)
            try:
                with normal_tensors():
                    if skip:
                        attempt = Attempt(outputs, None, skip)
                    else:
                        attempt = self._capture(work, args, outputs, options, kind)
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

    def _pool_for(
        self, work: Work, args: list[Any], outputs: Sequence[Any], static_outputs: bool
    ) -> tuple[Pool, Hashable]:
        """With what tells this forward from others, if it has activations."""
        if static_outputs:
            return self.pools.private(), None  # No other graph may write there.
        given = {storage_id(arg) for arg in tensors_in(args)}
        sizes = {
            storage_id(tensor): tensor.untyped_storage().nbytes()
            for tensor in tensors_in([outputs[at] for at in work.saved])
            if tensor.device == self.device and storage_id(tensor) not in given
        }
        if not (nbytes := sum(sizes.values())):
            return self.pools.shared(), None
        weights = (tensor.data_ptr() for tensor in tensors_in([args[i] for i in work.static]))
        forward = (id(work.piece), *weights)
        if self.keeps_activations(forward):
            return self.pools.for_activations(nbytes), forward
        return self.pools.shared(), forward

    def keeps_activations(self, forward: Hashable) -> bool:
        # A hook may read an activation on another stream, after autograd has let go of it.
        return not has_saved_tensor_hooks() and self.pools.can_keep_activations(forward)

    def _capture(
        self, work: Work, args: list[Any], outputs: Sequence[Any], options: Options, kind: Kind
    ) -> Attempt:
        """`outputs` are the warm-up's."""
        if work.piece:
            work.piece.running = None
        # Autograd keeps a training graph's outputs for longer than any step.
        static_outputs = not options.copy_outputs and kind == "inference"
        pool, forward = self._pool_for(work, args, outputs, static_outputs)
        inputs, graph = Inputs(work, args, self.device, kind == "backward"), self.new_graph()
        self.api.synchronize(self.device)
        self.api.empty_cache()  # In a capture, the allocator could not free it to make room.
        reserved = self.api.memory_reserved(self.device)
        with self.capturing(graph, work), self._captured_by(graph, pool.handle):
            staged = inputs.stage(args)
            captured = work.run_node_by_node(list(staged))
        pool.nbytes += max(0, self.api.memory_reserved(self.device) - reserved)

        results = Outputs(work, captured, {i: staged[i] for i in inputs.tensors})
        for (_, tensor), *others in results.groups:
            if others and tensor.device == self.device and not self.is_strided(tensor):
                raise RuntimeError("outputs that share memory in a private format")
        disown = (lambda tensor: tensor) if static_outputs else partial(self._disown, {})
        inputs.keep(staged, disown)
        results.keep(work.saved if pool.room else frozenset(), disown, graph, not static_outputs)
        recording = _GraphRecording(self, work, _Captured(graph, pool, inputs, results), forward)
        if pool.room:
            pool.contents, pool.filled_by = results.activations, forward
            outputs = results.activations.take_over(outputs)
        return Attempt(outputs, recording)

    def _disown(self, storages: dict[int, UntypedStorage], tensor: Tensor) -> Tensor:
        """The same memory in a tensor that does not own it, so that later captures can reuse it."""
        if tensor.device != self.device or not tensor.numel() or not self.is_strided(tensor):
            return tensor
        if storage_id(tensor) not in storages:
            storages[storage_id(tensor)] = self.storage_at(tensor)
        return self.tensor_in(storages[storage_id(tensor)], tensor)

    @contextmanager
    def _captured_by(self, graph: Any, pool: Any) -> Iterator[None]:
        # Not `api.graph(...)`, which leaves the stream switched when a capture fails.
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
        self._side_stream = None
        self.pools.forget()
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


class _Captured(NamedTuple):
    graph: Any
    pool: Pool
    inputs: Inputs
    outputs: Outputs


class _GraphRecording(Recording):
    def __init__(
        self, driver: StreamDriver, work: Work, captured: _Captured, forward: Hashable
    ) -> None:
        self._driver, self._work, self._forward = driver, work, forward
        self._captured: _Captured | None = captured
        self._used_in_step = 0
        captured.pool.recordings.add(self)
        self.engine, self.pool_id = driver.name, id(captured.pool)
        self.own_bytes, self.shared_bytes = 0, captured.pool.nbytes

    def retire(self) -> None:
        self._captured, self.retired = None, True

    def lost_inputs(self) -> set[int]:
        captured = self._captured
        return captured.inputs.lost() if captured else set()

    def replay(self, args: list[Any]) -> Sequence[Any] | None:  # type: ignore[override]
        driver = self._driver
        with driver.lock:
            if self._captured is None or driver.is_capturing():
                return None
            graph, pool, inputs, outputs = self._captured
            if not (self._suits_activations(pool) and inputs.fit(args)):
                return None
            if not outputs.copied and driver.step:
                if self._used_in_step == driver.step:
                    return None  # Its outputs are in use, so this call needs another recording.
                self._used_in_step = driver.step
            with torch.no_grad():
                driver.order_streams()
                inputs.copy_in(args)
                driver.launch(graph, self._work, args)
                inputs.write_back(args)
                results = outputs.copy_out(args)
            if pool.room:
                pool.contents, pool.filled_by = outputs.activations, self._forward
            self.replays += 1
        args.clear()
        return results

    def _suits_activations(self, pool: Pool) -> bool:
        """A recording that copies activations out serves only while no pool can keep them."""
        if pool.room:
            return pool.is_free() and not has_saved_tensor_hooks()
        return self._forward is None or not self._driver.keeps_activations(self._forward)
