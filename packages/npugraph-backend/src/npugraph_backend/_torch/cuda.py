"""What a CUDA graph capture needs beyond `torch.cuda`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .memory import extent_of, metadata_of


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def tensor_in(storage: UntypedStorage, like: Tensor) -> Tensor:
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata_of(like), storage)  # type: ignore[arg-type]


def storage_at(tensor: Tensor) -> UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(*extent_of(tensor))  # type: ignore[return-value]


def abandon_pool(device: torch.device, pool: Any) -> None:
    """A capture that fails may leave its stream allocating from its pool, and the pool alive."""
    with suppress(RuntimeError):  # Torch has closed it after all.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
