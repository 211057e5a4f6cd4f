"""A device that keeps the rules of graph capture, on CPU tensors.

- Nothing runs during a capture, and a replay uses the addresses that the capture saw.
- A graph keeps no memory alive but its pool's, and graphs of one pool overwrite each other.
- A capture needs a side stream. A host sync or an aclop operator spoils it, and its end raises.
- Attention lengths are frozen unless the dispatch mode saw the call, which then needs an update.
"""

import sys
import threading
import types
import weakref
from contextlib import contextmanager, nullcontext

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


@torch.library.custom_op("simulated::legacy", mutates_args=())
def legacy(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("simulated::npu_fused_infer_attention_score", mutates_args=())
def attention(x: torch.Tensor, *, actual_seq_lengths_kv: list[int]) -> torch.Tensor:
    return x * sum(actual_seq_lengths_kv)


@torch.library.custom_op("simulated::_npu_paged_attention", mutates_args=())
def paged_attention(x: torch.Tensor, context_lens: torch.Tensor) -> torch.Tensor:
    return x * context_lens.sum()


for _op in (legacy, attention, paged_attention):
    _op.register_fake(lambda x, *args, **kwargs: torch.empty_like(x))


def spoil(tensor):
    flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    flat.fill_(float("nan") if tensor.is_floating_point() else 0)


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Address:
    def __init__(self, tensor):
        self.storage = StorageWeakRef(tensor.untyped_storage())
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        assert storage is not None, "the graph uses memory that has been freed"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Stream:
    def __init__(self, device=None):
        self.waited_for = []

    def wait_stream(self, stream):
        self.waited_for.append(stream)


class Pool:
    def __init__(self):
        self.graphs, self.used = weakref.WeakSet(), False


class Capture(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, self.graph
        try:
            return self.launch(op, args, kwargs)
        except Exception:
            graph.spoiled = True
            raise

    def launch(self, op, args, kwargs):
        graph = self.graph
        if op.is_view or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op is torch.ops.simulated.legacy.default:
            raise RuntimeError("Cannot run aclop operators during NPU graph capture.")
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("107027: a stream cannot be synchronized during capture")

        def to_meta(x):
            if isinstance(x, torch.Tensor):
                size = x.untyped_storage().nbytes() // x.element_size()
                whole = torch.empty(size, dtype=x.dtype, device="meta")
                return whole.as_strided(x.shape, x.stride(), x.storage_offset())
            return torch.device("meta") if isinstance(x, torch.device) else x

        def allocate(meta):
            tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
            spoil(tensor)
            graph.memory.append(tensor)
            graph.device.reserved += tensor.untyped_storage().nbytes()
            return tensor

        if op._schema.returns and op._schema.returns[0].alias_info:
            result, made = args[0], []
        else:
            shapes = op(*tree_map(to_meta, args), **tree_map(to_meta, kwargs))
            result = tree_map_only(torch.Tensor, allocate, shapes)
            made = tensors(result)
        task = [op, *tree_map_only(torch.Tensor, Address, (args, kwargs)), made]
        if "paged" in op.name():
            task[1] = (task[1][0], args[1].clone())
        if op.namespace == "simulated" and graph.graph_dispatch_mode.active:
            graph.graph_dispatch_mode.graph_dispatch_records.append(task)
        graph.tasks.append(task)
        return result


class DispatchMode:
    def __init__(self):
        self.active, self.graph_dispatch_records, self.update_stream = False, [], Stream()

    def __enter__(self):
        self.active = True

    def __exit__(self, *error):
        self.active = False


class Graph:
    def __init__(self, device):
        self.device, self.tasks, self.memory = device, [], []
        self.spoiled = self.updated = self.auto_dispatch_capture = False
        self.graph_dispatch_mode = DispatchMode()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        device = self.device
        assert device.current_stream() is not device.default, "capture on the default stream"
        assert capture_error_mode == "thread_local"
        assert not device.is_current_stream_capturing()
        assert pool.graphs or not pool.used, "the pool has ended"
        pool.graphs.add(self)
        pool.used, self.pool, self.stream = True, pool, device.current_stream()
        device.graphs.add(self)
        device.local.capture = Capture(self)
        device.local.capture.__enter__()

    def capture_end(self):
        assert self.device.current_stream() is self.stream
        self.device.local.capture.__exit__(None, None, None)
        self.device.local.capture = None
        if self.spoiled:
            raise RuntimeError("the capture was invalidated by an earlier error")

    def update(self, cpu_update_input):
        assert self.auto_dispatch_capture
        records = self.graph_dispatch_mode.graph_dispatch_records
        for task, values in zip(records, cpu_update_input, strict=True):
            task[2].update({name: values[name] for name in values.keys() & task[2].keys()})
            if "context_lens" in values:
                task[1] = (task[1][0], values["context_lens"].clone())
        self.updated = True

    def replay(self):
        assert not self.spoiled
        assert self.updated or not self.graph_dispatch_mode.graph_dispatch_records, "it would hang"
        self.updated = False
        self.device.replays += 1
        with torch.inference_mode(False), torch.no_grad():
            for graph in list(self.pool.graphs):
                for tensor in graph.memory:
                    spoil(tensor)
            for op, args, kwargs, made in self.tasks:
                args, kwargs = tree_map_only(Address, Address.tensor, (args, kwargs))
                for target, value in zip(made, tensors(op(*args, **kwargs)), strict=False):
                    if value.numel():  # Unused results are empty, whatever their meta kernel says.
                        target.copy_(value)


class Device:
    """Stands in for `torch_npu.npu` or `torch.cuda`."""

    Stream = Stream

    def __init__(self):
        self.default, self.local = Stream(), threading.local()
        self.graphs, self.reserved, self.replays = weakref.WeakSet(), 0, 0
        self.events = []

    def NPUGraph(self):
        return Graph(self)

    CUDAGraph = NPUGraph

    def graph_pool_handle(self):
        return Pool()

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = before

    def device(self, device):
        return nullcontext()

    def synchronize(self, device=None):
        assert not self.is_current_stream_capturing()

    def is_current_stream_capturing(self):
        return getattr(self.local, "capture", None) is not None

    def memory_reserved(self, device=None):
        return self.reserved


def install_torch_npu(monkeypatch, device):
    """Modules by torch_npu's names, which note in `device.events` what is asked of them."""
    events = device.events

    def npugraphify_impl(model, inputs, static_input_idxs, **settings):
        events.append(("tree", static_input_idxs, settings))
        return model

    @contextmanager
    def compiler():
        events.append(("dump", device.is_current_stream_capturing()))
        yield

    def note(event):
        return lambda *args: events.append(event)

    modules = {
        "": {},
        ".npu._graph_tree": {
            "npugraphify_impl": npugraphify_impl,
            "reset_npugraph_trees": note("reset trees"),
            "get_manager": note("manager"),
        },
        ".npu._graph_tree_state": {"mark_step_begin": note("step")},
        "._inductor.npu_static_kernel": {"StaticKernelCompiler": compiler},
        ".utils._dynamo": {
            "_lazy_dynamo_setup": note("dynamo"),
            "_lazy_inductor_setup": note("inductor"),
        },
    }
    for name, contents in modules.items():
        module = types.ModuleType(f"torch_npu{name}")
        vars(module).update(contents)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    device.__spec__ = None
    monkeypatch.setitem(sys.modules, "torch_npu.npu", device)
