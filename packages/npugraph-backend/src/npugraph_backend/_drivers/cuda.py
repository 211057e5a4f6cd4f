"""The CUDA driver."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._analysis.piece import Boxed
from .._torch import cuda, inductor
from .base import Work
from .stream import StreamDriver


class CudaDriver(StreamDriver):
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.cuda)

    def new_graph(self) -> Any:
        return self.api.CUDAGraph()

    @contextmanager
    def capturing(self, graph: Any, work: Work) -> Iterator[None]:
        """Make cuBLAS take its workspace from the graph's pool.

        A graph keeps the workspace's address. One from outside the pool is freed under it when
        another graph of the stream is destroyed, or when Inductor records.
        """
        cuda.free_cublas_workspaces()
        try:
            yield
        finally:
            cuda.free_cublas_workspaces()

    def storage_at(self, tensor: Tensor) -> UntypedStorage:
        return cuda.storage_at(tensor)

    def tensor_in(self, storage: UntypedStorage, like: Tensor) -> Tensor:
        return cuda.tensor_in(storage, like)

    def abandon(self, pool: Any) -> None:
        cuda.abandon_pool(self.device, pool)

    def tree_function(self, *args: Any, **kwargs: Any) -> Boxed:
        return inductor.trees().cudagraphify_impl(*args, **kwargs)  # type: ignore[no-any-return]

    def mark_step(self) -> None:
        if self.uses_trees:
            torch.compiler.cudagraph_mark_step_begin()

    def reset(self) -> None:
        super().reset()
        if self.uses_trees:
            self.uses_trees = False
            inductor.trees().reset_cudagraph_trees()
