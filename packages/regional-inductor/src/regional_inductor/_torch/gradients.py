"""Keeps AOTAutograd from two kinds of wrong gradient."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomPartitionerFn, get_hash_for_files

from .graphs import storage_id

aten = torch.ops.aten


@contextmanager
def corrected() -> Iterator[None]:
    partitioner = inductor_config.custom_partitioner_fn or Partitioner()
    with (
        # By default the backward is traced under the forward's autocast, also where that was off.
        autograd_config.patch(backward_pass_autocast="off"),
        inductor_config.patch(custom_partitioner_fn=partitioner),
    ):
        yield


class Partitioner(CustomPartitionerFn):
    """Min-cut may save an input that the forward then overwrites. This saves a copy."""

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))  # type: ignore[no-any-return]

    def __call__(self, joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> Any:
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **kwargs)
        overwritten = {_memory_of(node) for node in _overwritten_inputs(joint.graph)} - {None}
        output: Any = forward.graph.output_node()
        results = list(output.args[0])
        for at in range(kwargs["num_fwd_outputs"], len(results)):
            if _memory_of(saved := results[at]) in overwritten:
                first = next(node for node in forward.graph.nodes if node.op != "placeholder")
                with forward.graph.inserting_before(
                    first if saved.op == "placeholder" else saved.next
                ):
                    results[at] = forward.graph.call_function(aten.clone.default, (saved,))
                results[at].meta["val"] = saved.meta["val"].clone()
                output.args = (type(output.args[0])(results),)
                forward.recompile()
        return forward, backward


def _overwritten_inputs(joint: fx.Graph) -> Iterator[Any]:
    """By the graph itself, or by AOTAutograd with one of the graph's results."""
    for node in joint.find_nodes(op="call_function", target=aten.copy_.default):
        yield node.args[0]
    results = joint.output_node().meta.get("desc", ())
    written = [result.mutated_input for result in results if hasattr(result, "mutated_input")]
    yield from (
        node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written
    )


def _memory_of(node: Any) -> int | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return storage_id(value) if is_dense else None  # type: ignore[arg-type]
