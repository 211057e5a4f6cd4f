"""torch_npu, which is imported only when it is needed."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, UntypedStorage

from .memory import extent_of, metadata_of


@cache
def _module(name: str) -> Any:
    try:
        importlib.import_module("torch_npu")
    except ImportError as error:
        raise RuntimeError(
            f"the NPU needs torch_npu (this package's extra `npu`) and CANN: {error}"
        ) from error
    return importlib.import_module(name)


def api() -> Any:
    return _module("torch_npu.npu")


def trees() -> Any:
    return _module("torch_npu.npu._graph_tree")


def storage_at(tensor: Tensor) -> UntypedStorage:
    return _module("torch_npu._C")._construct_storage_from_data_pointer(*extent_of(tensor))  # type: ignore[no-any-return]


def tensor_in(storage: UntypedStorage, like: Tensor) -> Tensor:
    return _module("torch_npu._C")._construct_NPU_Tensor_From_Storage_And_Metadata(  # type: ignore[no-any-return]
        metadata_of(like), storage
    )


def has_base_format(tensor: Tensor) -> bool:
    """NCHW, NHWC, ND or NCDHW. In the others, such as NZ, strides do not describe the memory."""
    return int(_module("torch_npu").get_npu_format(tensor)) in (0, 1, 2, 30)


def can_update_v3_attention() -> bool:
    return bool(_module("torch_npu.npu.utils")._is_gte_cann_version("9.1.0"))


def update_plan(compiled: object) -> list[dict[str, Any]]:
    """What Inductor has noted on a function about the lengths of each attention call."""
    return list(getattr(compiled, "_torch_npu_aclgraph_update_plan", None) or [])


def resolve_update_plan(plan: list[dict[str, Any]], args: Sequence[Any]) -> list[dict[str, Any]]:
    return list(
        _module("torch_npu.npu._aclgraph_update_plan.resolver").resolve_aclgraph_update_plan(
            plan, args
        )
    )


def mark_tree_step() -> None:
    _module("torch_npu.npu._graph_tree_state").mark_step_begin()


@contextmanager
def static_kernel_compiler() -> Iterator[None]:
    """Its build folder is of no use once it has installed the kernels. It refuses symlinks."""
    with tempfile.TemporaryDirectory(prefix="npugraph-") as folder:
        path = str(Path(folder).resolve())
        with _module("torch_npu._inductor.npu_static_kernel").StaticKernelCompiler(path):
            yield


def set_up_inductor() -> None:
    _module("torch_npu.utils._dynamo")._lazy_dynamo_setup()
    _module("torch_npu.utils._dynamo")._lazy_inductor_setup()
