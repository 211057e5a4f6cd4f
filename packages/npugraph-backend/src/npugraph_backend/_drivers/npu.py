"""The driver for Ascend NPUs, through torch_npu."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._analysis.operators import base_name
from .._analysis.piece import Boxed
from .._analysis.recordable import skip_for
from .._options import Options
from .._report import Kind, Skip
from .._torch import npu
from .._torch.basics import Operator
from .base import Work
from .stream import StreamDriver

# The operators that `NPUGraph.update` can change, and which of their arguments.
LENGTH_ARGUMENTS: dict[str, tuple[str, ...]] = {
    "npu_fused_infer_attention_score": ("actual_seq_lengths", "actual_seq_lengths_kv"),
    "npu_fused_infer_attention_score_v2": ("actual_seq_qlen", "actual_seq_kvlen"),
    "npu_fusion_attention_v3": ("actual_seq_qlen", "actual_seq_kvlen"),
    "npu_fusion_attention_grad_v3": ("actual_seq_qlen", "actual_seq_kvlen"),
    "_npu_paged_attention": ("context_lens",),
    "npu_multi_head_latent_attention": ("context_lens",),
}


class NpuDriver(StreamDriver):
    name = "npu"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, npu.api())

    def new_graph(self) -> Any:
        return self.api.NPUGraph()

    def storage_at(self, tensor: Tensor) -> UntypedStorage:
        return npu.storage_at(tensor)

    def tensor_in(self, storage: UntypedStorage, like: Tensor) -> Tensor:
        return npu.tensor_in(storage, like)

    def is_strided(self, tensor: Tensor) -> bool:
        return npu.has_base_format(tensor)

    def needs(self, work: Work) -> dict[str, int]:
        # A graph keeps a stream of the device, and one more if it has collectives.
        return {"npu_stream_budget": 2 if work.piece and work.piece.communicates() else 1}

    def refusal(self) -> Skip | None:
        if os.environ.get("TASK_QUEUE_ENABLE", "").strip() != "2":
            return None
        return skip_for(
            "task_queue",
            "torch_npu cannot capture graphs under TASK_QUEUE_ENABLE=2",
            "Set TASK_QUEUE_ENABLE to 1 or 0 before the program starts",
        )

    def explain(self, error: Exception) -> Skip:
        if "aclop" not in str(error):
            return super().explain(error)
        return skip_for(
            "aclop",
            "this is a legacy aclop operator, and only aclnn operators can be captured",
            "Set torch.npu.config.allow_internal_format = False and call "
            "torch.npu.set_compile_mode(jit_compile=False), before the model goes to the NPU",
        )

    def warming_up(self, options: Options) -> AbstractContextManager[Any]:
        return npu.static_kernel_compiler() if options.npu_static_kernels else nullcontext()

    def length_arguments(self, op: Operator, named: Mapping[str, Any]) -> Sequence[str]:
        name = base_name(op)
        if name.endswith("_v3") and (
            named.get("input_layout") == "BNSD" or not npu.can_update_v3_attention()
        ):
            return ()  # torch_npu captures it as a plain operator.
        if name == "npu_multi_head_latent_attention" and not op.name().endswith(".out"):
            return ()
        return LENGTH_ARGUMENTS.get(name, ())

    @contextmanager
    def capturing(self, graph: Any, work: Work) -> Iterator[None]:
        if work.lengths is None:
            yield
            return
        graph.auto_dispatch_capture = True
        with graph.graph_dispatch_mode:
            yield
        # An update that reached the wrong call, or none, would leave stale lengths in silence.
        found, expected = len(graph.graph_dispatch_mode.graph_dispatch_records), work.lengths.calls
        if found != expected:
            raise RuntimeError(f"torch_npu can update {found} of {expected} attention calls")

    def launch(self, graph: Any, work: Work, args: list[Any]) -> None:
        if work.lengths is None:
            graph.replay()
            return
        # Each attention call waits for an event that only an update records.
        graph.update(work.lengths.values(args))
        graph.replay()
        # The next update must not record those events before this replay has reset them.
        graph.graph_dispatch_mode.update_stream.wait_stream(self.api.current_stream(self.device))

    def trees(self, work: Work, args: list[Any], kind: Kind) -> Boxed | None:
        # The manager refuses such attention without a plan from Inductor, constant lengths too.
        if work.piece and any(self.length_arguments(*call) for call in work.piece.calls()):
            return None
        return super().trees(work, args, kind)

    def tree_function(self, *args: Any, **kwargs: Any) -> Boxed:
        return npu.trees().npugraphify_impl(*args, **kwargs)  # type: ignore[no-any-return]

    def mark_step(self) -> None:
        if self.uses_trees:
            npu.mark_tree_step()

    def reset(self) -> None:
        super().reset()
        if self.uses_trees:
            self.uses_trees = False
            npu.trees().reset_npugraph_trees()
