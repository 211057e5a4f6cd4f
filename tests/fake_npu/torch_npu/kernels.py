"""Every operator: the CPU's kernel on the host's view of the memory, at once or in a replay."""

import threading
from collections import namedtuple
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from . import memory, npu
from .memory import Address

aten = torch.ops.aten
# `tensors` and `nbytes` are what it wrote. A foreach copy writes several tensors in one launch.
Launched = namedtuple("Launched", "name tensors nbytes replayed")
# The bodies of operators that are not torch's, which take tensors on the host.
bodies = {}
updatable = set()
_logs = []
_drawing = threading.RLock()
_WRITE_A_PART = ("index_copy", "index_put", "_index_put_impl_", "index_add", "scatter")
_STRIPPED = torch._C.DispatchKeySet(torch._C.DispatchKey.Python) | torch._C.DispatchKeySet(
    torch._C.DispatchKey.PythonTLSSnapshot
)


@contextmanager
def launches():
    """Gives a list of what runs on the device."""
    _logs.append(log := [])
    try:
        yield log
    finally:
        _logs.pop()


def mapped(function, kind, value):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, kind, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, kind, item) for item in value)
    return value


def found(kind, value):
    mapped((items := []).append, kind, value)
    return items


def _on(device, named):
    return {key: device if key == "device" else value for key, value in named.items()}


@contextmanager
def _as_a_kernel():
    with torch._C._ExcludeDispatchKeyGuard(_STRIPPED), torch._C._DisableAutocast(), torch.no_grad():
        yield


def _call(op, named):
    function = bodies.get(op, op)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return function(**named)
    with _drawing:
        state = torch.get_rng_state()
        torch.set_rng_state(npu.get_rng_state())
        try:
            return function(**named)
        finally:
            npu.set_rng_state(torch.get_rng_state())
            torch.set_rng_state(state)


def _note(op, named, written, replayed):
    if _logs:
        name, nbytes = op.overloadpacket.__name__, sum(tensor.nbytes for tensor in written)
        tensors = [tensor for tensor in found(Tensor, named) if tensor not in set(written)]
        if name.startswith(_WRITE_A_PART) and named["self"].data_ptr() == written[0].data_ptr():
            nbytes = tensors[-1].nbytes
        _logs[-1].append(Launched(name, len(written), nbytes, replayed))


class Launch:
    """A captured kernel. It has device tensors by address, and all else by value."""

    def __init__(self, op, named, written, results):
        self.op, self.written = op, written
        self.named = mapped(self._freeze, Tensor, _on(torch.device("cpu"), named))
        self.results = [Address(tensor) for tensor in results]

    @staticmethod
    def _freeze(tensor):
        return tensor.clone() if tensor.is_cpu else Address(tensor)

    def update(self, values):
        self.named.update(mapped(self._freeze, Tensor, values))

    def run(self, replayed):
        with _as_a_kernel():
            named = mapped(Address.on_host, Address, self.named)
            values = found(Tensor, _call(self.op, named))
            results = [address.on_host() for address in self.results]
            for result, value in zip(results, values, strict=False):
                if value.numel():  # An unused result is empty, whatever its meta kernel says.
                    result.copy_(value)
            written = found(Tensor, [named[name] for name in self.written])
            _note(self.op, named, written or results, replayed)


def allocate(like):
    graph = npu.current_stream().graph
    storage = memory.new_storage(like.untyped_storage().nbytes(), graph and graph.pool)
    return memory.tensor_in(storage, like.dtype, like.storage_offset(), like.shape, like.stride())


def _to_host(tensor):
    return tensor if tensor.is_cpu else Address(tensor).on_host()


def _to_meta(tensor):
    if tensor.is_cpu and not tensor.dim():
        return tensor
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    whole = torch.empty(size, dtype=tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _from_host(value):
    result = allocate(value)
    Address(result).on_host().untyped_storage().copy_(value.untyped_storage())
    return result


def _repoint(tensor, to):
    return memory.point(tensor, to.untyped_storage(), to.storage_offset(), to.shape, to.stride())


def run(op, *args, **kwargs):
    formals = op._schema.arguments
    named = dict(zip((formal.name for formal in formals), args, strict=False), **kwargs)
    if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        # A number that torch had wrapped in a tensor arrives here as a number again.
        for name in (f.name for f in formals if f.type == torch.TensorType.get()):
            if isinstance(number := named[name], int | float):
                dtype = torch.result_type(found(Tensor, named)[0], number)
                with _as_a_kernel():
                    named[name] = torch.scalar_tensor(number, dtype=dtype, device="cpu")
    written = [
        f.name for f in formals if f.alias_info and f.alias_info.is_write and f.name in named
    ]
    with _as_a_kernel():
        graph = npu.current_stream().graph
        result = _capture(graph, op, named, written) if graph else _run(op, named, written)
    if not any(returned.alias_info for returned in op._schema.returns):
        return result
    results = [named[name] for name in written][: len(op._schema.returns)]
    return results[0] if len(results) == 1 else tuple(results)


def _run(op, named, written):
    on_host = mapped(_to_host, Tensor, _on(torch.device("cpu"), named))
    result = _call(op, on_host)
    ours, theirs = (found(Tensor, [one[name] for name in written]) for one in (named, on_host))
    _note(op, on_host, theirs or found(Tensor, result), False)
    for outer, inner in zip(ours, theirs, strict=True):
        if outer.shape != inner.shape:  # An `out` that was empty.
            _repoint(outer, _from_host(inner))
    if any(returned.alias_info for returned in op._schema.returns):
        return None
    return mapped(_from_host, Tensor, result)


def _capture(graph, op, named, written):
    if torch.Tag.data_dependent_output in op.tags or op is aten.nonzero.default:
        npu.synchronize()
    result, outs = None, found(Tensor, [named[name] for name in written])
    makes = not all(returned.alias_info for returned in op._schema.returns)
    if makes or not all(out.numel() for out in outs):
        shapes = mapped(_to_meta, Tensor, _on(torch.device("meta"), named))
        meta = op(**shapes)
        for out, shape in zip(outs, found(Tensor, [shapes[n] for n in written]), strict=True):
            if out.shape != shape.shape:
                _repoint(out, allocate(shape))
        result = mapped(allocate, Tensor, meta) if makes else None
    graph.launches.append(launch := Launch(op, named, written, found(Tensor, result)))
    if op in updatable and graph.graph_dispatch_mode.active:
        graph.graph_dispatch_mode.graph_dispatch_records.append(launch)
    return result


def _empty(op, *args, **kwargs):
    with _as_a_kernel():
        result = allocate(op(*args, **{**kwargs, "device": "meta", "pin_memory": None}))
    fills = torch.utils.deterministic.fill_uninitialized_memory
    if fills and torch.are_deterministic_algorithms_enabled():
        result.fill_(float("nan") if result.is_floating_point() else 1)
    return result


def _copy_from(source, target, non_blocking=False):
    if source.is_cpu or target.is_cpu:
        npu.refuse_in_capture("107030: a blocking copy during capture")
    run(aten.copy_.default, target, source)
    return target


def _foreach_copy(targets, sources, non_blocking=False):
    """One launch only for dense tensors of one dtype, with the strides of their partners."""
    pairs = list(zip(targets, sources, strict=True))
    fast = len({(tensor.dtype, tensor.device) for tensor in (*targets, *sources)}) == 1 and all(
        a.stride() == b.stride() and torch.ops.aten.is_non_overlapping_and_dense(a)
        for a, b in pairs
    )
    if fast:
        run(aten._foreach_copy_.default, targets, sources)
    else:
        for target, source in pairs:
            target.copy_(source)


def _resize(tensor, size, memory_format=None):
    with _as_a_kernel():
        shape = _to_meta(tensor).resize_(size, memory_format=memory_format)
        if shape.untyped_storage().nbytes() > tensor.untyped_storage().nbytes():
            assert not tensor.numel(), "the fake NPU grows only empty tensors"
            return _repoint(tensor, allocate(shape))
        storage = tensor.untyped_storage()
        return memory.point(tensor, storage, shape.storage_offset(), shape.shape, shape.stride())


def _set_storage(tensor, storage):
    return memory.point(tensor, storage, 0, (storage.nbytes() // tensor.itemsize,), (1,))


def _fallback(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(memory.CPU_KERNEL, *args, **kwargs)
    return run(op, *args, **kwargs)


def untraced(function):
    """Dynamo would take a kernel in Python for a part of the program, and compile it."""

    def kernel(*args, **kwargs):
        return function(*args, **kwargs)

    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


_everything = torch.library.Library("_", "IMPL")
_everything.fallback(untraced(_fallback), "PrivateUse1")
library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", untraced(_copy_from), "PrivateUse1")
library.impl("_copy_from", torch.library.fallthrough_kernel, "Conjugate")
library.impl("_foreach_copy_", untraced(_foreach_copy), "PrivateUse1")
library.impl("resize_", untraced(_resize), "PrivateUse1")
library.impl("set_.source_Storage", untraced(_set_storage), "PrivateUse1")
library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
# `torch.tensor` under a dispatch mode does not find a fallback.
for _op in (aten.empty.memory_format, aten.empty_strided.default):
    library.impl(_op, untraced(partial(_empty, _op)), "PrivateUse1")
# Without these, torch would take them apart, or ask for a kernel that no CPU has.
for _name in ("native_layer_norm", "embedding", "convolution", "convolution_backward"):
    _op = getattr(aten, _name).default
    library.impl(_op, untraced(partial(run, _op)), "PrivateUse1")


def _autocast(op):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype("npu")
        with torch.autocast("npu", enabled=False):
            return op(*mapped(lambda tensor: tensor.to(dtype), Tensor, args), **kwargs)

    return kernel


_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in ("mm", "addmm", "bmm", "matmul", "linear", "conv2d"):
    _op = getattr(aten, _name).default
    library.impl(_op, untraced(_autocast(_op)), "AutocastPrivateUse1")


def _clone_storage(storage, plain=torch.UntypedStorage.clone):
    """For deepcopy. This device has no allocator in C++."""
    if storage.device.type != "npu":
        return plain(storage)
    return _bytes_in(storage).clone().untyped_storage()


def _storage_to_host(storage, plain=torch.UntypedStorage.cpu):
    """For torch.save."""
    if storage.device.type != "npu":
        return plain(storage)
    return _bytes_in(storage).cpu().untyped_storage()


def _storage_to(storage, *, device, non_blocking=False, plain=torch.UntypedStorage.to):
    """For torch.load."""
    if "npu" not in (storage.device.type, torch.device(device).type):
        return plain(storage, device=device, non_blocking=non_blocking)
    return _bytes_in(storage).to(device).untyped_storage()


def _bytes_in(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


torch.UntypedStorage.clone = _clone_storage
torch.UntypedStorage.cpu = _storage_to_host
torch.UntypedStorage.to = _storage_to
