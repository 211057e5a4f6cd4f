"""The CUDA driver."""

from __future__ import annotations

from typing import Any

import torch

from .._analysis.piece import Boxed
from .._torch import inductor
from .stream import StreamDriver


class CudaDriver(StreamDriver):
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.cuda)

    def new_graph(self) -> Any:
        return self.api.CUDAGraph()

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
