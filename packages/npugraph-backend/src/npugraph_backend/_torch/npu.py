"""torch_npu, which is imported only when it is needed."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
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
