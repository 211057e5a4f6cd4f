"""The allocator. Device tensors point into segments of host memory."""

import itertools
import weakref
from collections import deque

import torch

DEVICE = torch.device("npu", 0)
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
ND = 2
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_GRAIN = 512
_pools = weakref.WeakSet()


class Usage:
    reserved = peak = 0


class Segment:
    def __init__(self, nbytes):
        self.host = torch.UntypedStorage(nbytes, device="cpu").fill_(255)  # NaN, or -1.
        self.address, self.nbytes = self.host.data_ptr(), nbytes
        Usage.reserved += nbytes
        Usage.peak = max(Usage.peak, Usage.reserved)

    def __del__(self, usage=Usage):
        usage.reserved -= self.nbytes


class Pool:
    """Lives while a graph or a tensor uses it.

    As in a device's allocator, the best fit is split, and free neighbours merge within a segment.
    Unlike there, a new segment has just the size asked for, so that small models show what large
    ones would.
    """

    def __init__(self):
        self.segments, self.graphs = [], weakref.WeakSet()
        self.returned, self._free = deque(), []
        _pools.add(self)

    def take(self, nbytes):
        if self.returned:
            self._merge()
        fits = [block for block in self._free if block[2] >= nbytes]
        if not fits:
            self.segments.append(Segment(nbytes))
            return len(self.segments) - 1, 0, nbytes
        index, start, size = best = min(fits, key=lambda block: block[2])
        self._free.remove(best)
        if size > nbytes:
            self._free.append((index, start + nbytes, size - nbytes))
        return index, start, nbytes

    def _merge(self):
        returned = (self.returned.popleft() for _ in range(len(self.returned)))
        blocks, self._free = sorted(itertools.chain(self._free, returned)), []
        for index, start, size in blocks:
            last = self._free[-1] if self._free else None
            if last and (last[0], last[1] + last[2]) == (index, start):
                self._free[-1] = (index, last[1], last[2] + size)
            else:
                self._free.append((index, start, size))


class _Block:
    def __init__(self, pool, nbytes):
        self.pool, self.place = pool, pool.take(nbytes)

    def __del__(self):
        self.pool.returned.append(self.place)


class Address:
    """Where a tensor lies. It keeps nothing alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.segment = getattr(storage, "segment", None) if storage.nbytes() else None
        self.start, self.nbytes = storage.data_ptr(), storage.nbytes()
        self.dtype, self.shape, self.strides = tensor.dtype, tensor.shape, tensor.stride()
        self.offset, self.conjugate = tensor.storage_offset(), tensor.is_conj()

    def on_host(self):
        with torch.inference_mode(False):
            tensor = torch.empty(0, dtype=self.dtype, device="cpu")
            if not self.nbytes:
                return tensor.new_empty_strided(self.shape, self.strides)
            segment = self.segment()
            assert segment is not None, "the device uses memory that has been freed"
            start = self.start - segment.address
            storage = segment.host[start : start + self.nbytes]
            tensor.set_(storage, self.offset, self.shape, self.strides)
            return tensor.conj() if self.conjugate else tensor


def new_storage(nbytes, pool=None):
    torch.npu._lazy_init()
    size = max(1, -(-nbytes // _GRAIN)) * _GRAIN
    if pool is None:
        owner = segment = Segment(size)
        start = 0
    else:
        owner = _Block(pool, size)
        segment, start = pool.segments[owner.place[0]], owner.place[1]
    storage = torch._C._construct_storage_from_data_pointer(segment.address + start, DEVICE, nbytes)
    storage.owner, storage.segment = owner, weakref.ref(segment)
    return storage


def point(tensor, storage, offset, shape, strides):
    return _SET.redispatch(CPU_KERNEL, tensor, storage, offset, shape, strides)


def tensor_in(storage, dtype, offset, shape, strides):
    return point(torch._C._acc.create_empty_tensor((0,), dtype), storage, offset, shape, strides)


def tensor_from_metadata(metadata, storage):
    """As the graph-tree managers make a tensor in a pool that does not own its memory."""
    address = storage.data_ptr()
    segments = (segment for pool in list(_pools) for segment in pool.segments)
    (segment,) = (s for s in segments if s.address <= address < s.address + s.nbytes)
    storage.segment = weakref.ref(segment)
    layout = (metadata[key] for key in ("dtype", "storage_offset", "size", "stride"))
    return tensor_in(storage, *layout)


def format_of(tensor):
    return getattr(tensor.untyped_storage(), "format", ND)
