"""Storages, and who uses them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage


def users_of(storage: UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def uninitialized(nbytes: int, device: torch.device) -> Tensor:
    """In deterministic mode `empty` fills its result, and a graph would do so at each replay."""
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(fills)


def extent_of(tensor: Tensor) -> tuple[int, torch.device, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), tensor.device, storage.nbytes()


def metadata_of(tensor: Tensor) -> dict[str, Any]:
    """As the graph-tree managers describe a tensor."""
    storage = tensor.untyped_storage()
    return {
        "nbytes": storage.nbytes(),
        "data_ptr": storage.data_ptr(),
        "size": tensor.shape,
        "stride": tensor.stride(),
        "dtype": tensor.dtype,
        "device": tensor.device,
        "storage_offset": tensor.storage_offset(),
    }


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
