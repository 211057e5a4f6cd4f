"""torch_npu, which is imported only when it is needed."""

from __future__ import annotations

import importlib
from typing import Any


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


def mark_tree_step() -> None:
    _module("torch_npu.npu._graph_tree_state").mark_step_begin()


def static_kernel_compiler() -> Any:
    return _module("torch_npu._inductor.npu_static_kernel").StaticKernelCompiler()


def set_up_inductor() -> None:
    _module("torch_npu.utils._dynamo")._lazy_dynamo_setup()
    _module("torch_npu.utils._dynamo")._lazy_inductor_setup()
