"""`torch.npu`: streams, graphs and the generator. It also serves as `torch.cuda`."""

import os
import sys
import threading
import types
import weakref
from contextlib import contextmanager, nullcontext

import torch

__path__ = []  # torch_npu has modules below this one.
_local = threading.local()
generator = torch.Generator()
graphs = weakref.WeakSet()
# What has been asked of the parts that do nothing here, for the tests to look at.
events = []
_started_in = None


class Stream:
    def __init__(self, device=None):
        self.waited_for, self.graph = [], None

    def wait_stream(self, other):
        self.waited_for = [*self.waited_for[-15:], other]

    def synchronize(self):
        synchronize()


_default = Stream()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return getattr(_local, "stream", _default)


@contextmanager
def stream(new):
    before, _local.stream = current_stream(), new
    try:
        yield
    finally:
        _local.stream = before


def is_current_stream_capturing():
    return current_stream().graph is not None


def refuse_in_capture(message):
    if graph := current_stream().graph:
        graph.spoiled = True
        raise RuntimeError(message)


def synchronize(device=None):
    _lazy_init()
    refuse_in_capture("107027: a stream cannot be synchronized during capture")


class _DispatchMode:
    def __init__(self):
        self.active, self.graph_dispatch_records, self.update_stream = False, [], Stream()

    def __enter__(self):
        self.active = True

    def __exit__(self, *error):
        self.active = False


class NPUGraph:
    def __init__(self):
        self.launches, self.graph_dispatch_mode = [], _DispatchMode()
        self.spoiled = self.updated = self.auto_dispatch_capture = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert current_stream() is not _default, "capture on the default stream"
        assert not is_current_stream_capturing()
        handle = pool or graph_pool_handle()
        self.pool = handle.pool() if handle.pool else _memory().Pool()
        assert not handle.pool or (self.pool and self.pool.graphs), "the pool has ended"
        handle.pool = weakref.ref(self.pool)
        self.pool.graphs.add(self)
        self.stream, self.error_mode = current_stream(), capture_error_mode
        self.stream.graph = self
        graphs.add(self)

    def capture_end(self):
        assert current_stream() is self.stream
        self.stream.graph = None
        if self.spoiled:
            raise RuntimeError("the capture was invalidated by an earlier error")

    def update(self, cpu_update_input):
        assert self.auto_dispatch_capture
        records = self.graph_dispatch_mode.graph_dispatch_records
        for launch, values in zip(records, cpu_update_input, strict=True):
            launch.update(values)
        self.updated = True

    def replay(self):
        assert not self.spoiled
        assert self.updated or not self.graph_dispatch_mode.graph_dispatch_records, "it would hang"
        self.updated = False
        for launch in self.launches:
            launch.run(replayed=True)


CUDAGraph = NPUGraph


def graph_pool_handle():
    return types.SimpleNamespace(pool=None)


def _memory():
    return sys.modules["torch_npu.memory"]


def memory_reserved(device=None):
    return _memory().Usage.reserved


def max_memory_allocated(device=None):
    return _memory().Usage.peak


def reset_peak_memory_stats(device=None):
    _memory().Usage.peak = memory_reserved()


memory_allocated = memory_reserved


def empty_cache():
    assert not is_current_stream_capturing()
    events.append("empty cache")


def manual_seed_all(seed):
    generator.manual_seed(seed)


manual_seed = manual_seed_all


def get_rng_state(device=None):
    return generator.get_state()


def set_rng_state(state, device=None):
    generator.set_state(state)


def device(device):
    return nullcontext()


def set_device(device):
    pass


def current_device():
    return 0


def device_count():
    return 1


def get_device_name(device=None):
    return "Fake NPU"


def is_available():
    return True


def _lazy_init():
    global _started_in
    if _is_in_bad_fork():
        raise RuntimeError("the NPU was started before this process was forked")
    _started_in = os.getpid()


def is_initialized():
    return _started_in == os.getpid()


def _is_in_bad_fork():
    return _started_in not in (None, os.getpid())


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]
