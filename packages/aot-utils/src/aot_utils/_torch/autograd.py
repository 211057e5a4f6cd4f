"""AOTAutograd, decompositions and fake tensors, as `make_backend` needs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import corrections

__all__ = ["core_aten_decompositions", "get_decompositions", "unset_fake_temporarily"]


def compile_with_autograd(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    compilers: dict[str, Callable[..., Any]],
    decompositions: dict[Any, Callable[..., Any]],
    recompute: bool,
) -> Callable[..., Any]:
    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        # Checkpointed regions are recomputed under either partitioner.
        if not recompute:
            return default_partition(joint, *args, **kwargs)
        corrections.keep_clones_of_inputs(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    corrections.check_one_hot_classes(gm)
    with corrections.backward_traced_without_autocast():
        return aot_autograd(  # type: ignore[no-any-return]
            fw_compiler=corrections.copying_overwritten_inputs(compilers["forward"]),
            bw_compiler=corrections.without_autocast(compilers["backward"]),
            inference_compiler=compilers["inference"],
            decompositions=corrections.with_true_logsumexp(decompositions),
            partition_fn=partition,
        )(gm, example_inputs)


def is_parameter(node: fx.Node, dynamo_parameters: frozenset[int]) -> bool:
    """Whether an input of one of AOTAutograd's graphs is a parameter, or a part of one."""
    source = corrections.whole(node.meta.get("desc"))
    if type(source).__name__ == "PlainAOTInput":
        return source.idx in dynamo_parameters
    return type(source).__name__ == "ParamAOTInput"


def static_fake_mode() -> FakeTensorMode:
    """Only sizes that depend on data are symbolic in it."""
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def is_dense(value: torch.Tensor) -> bool:
    from torch._prims_common import is_non_overlapping_and_dense_or_false

    return value.layout == torch.strided and is_non_overlapping_and_dense_or_false(value)
