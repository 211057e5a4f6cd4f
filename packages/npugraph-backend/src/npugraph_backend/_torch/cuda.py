"""What a CUDA graph capture needs beyond `torch.cuda`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def abandon_pool(device: torch.device, pool: Any) -> None:
    """A capture that fails may leave its stream allocating from its pool, and the pool alive."""
    with suppress(RuntimeError):  # Torch has closed it after all.
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
