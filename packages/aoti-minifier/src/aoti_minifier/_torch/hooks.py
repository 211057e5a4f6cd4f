"""What runs inside the user's own process: watched calls, and checks of their results."""

from __future__ import annotations

import copy
import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.compile_fx as compile_fx
from torch._dynamo import exc
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram

from .._case.graph import Graph
from . import from_fx, harness, loading, settings
from .judge import Judge
from .values import Store

original_compile = torch._inductor.aoti_compile_and_package


def is_program(value: object) -> bool:
    return isinstance(value, ExportedProgram) and value.example_inputs is not None


def run_package(
    program: ExportedProgram, package: Any, configs: dict[str, Any], accuracy: bool
) -> harness.Report | None:
    """Load and run a package on copies of the inputs. Reports results that are not eager's."""
    with torch.no_grad(), loading.restoring_state(), tempfile.TemporaryDirectory() as folder:
        if isinstance(package, io.IOBase):
            if not package.readable():
                return None
            position, path = package.tell(), Path(folder, "model.pt2")
            package.seek(0)
            path.write_bytes(package.read())
            package.seek(position)
            package = str(path)
        compiled = torch._inductor.aoti_load_package(package)
        judge = Judge(program) if accuracy else None
        results = harness.run_compiled(compiled, program, judge.eager.calls if judge else 1)
        if judge is None:
            return None
        # A compile that tests the operators is not watched, and leaves the user's files alone.
        with mock.patch.object(torch._inductor, "aoti_compile_and_package", original_compile):
            return harness.assess(judge, results, configs | {"aot_inductor.output_path": ""})


class JitGraph:
    """A graph on its way into Inductor, copied before the passes change it."""

    def __init__(self, module: torch.fx.GraphModule, examples: list[Any], kind: str) -> None:
        self.kind = kind
        self.module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        self.examples = list(examples)
        self.settings = settings.in_force()  # torch.compile's options hold only while it compiles

    def read(self, store: Path, inputs: list[Any] | None = None) -> Graph:
        """With the `inputs` of a call, the graph has their values; otherwise random ones."""
        with unset_fake_temporarily(), torch.utils._python_dispatch._disable_current_modes():
            return from_fx.read_compiled(self.module, self.examples, inputs, Store(store))


Guard = Callable[[JitGraph, list[Any] | None], Any]


@contextmanager
def watching(aoti: Callable[..., Any], guard: Guard) -> Iterator[None]:
    """Send AOTInductor's calls to `aoti`, and wrap JIT compiles and first calls in `guard`.

    `guard(graph, inputs)` is a context manager; `inputs` is None for the compile.
    """
    original_inner = compile_fx._compile_fx_inner

    def inner(module: Any, examples: Any, *args: Any, **kwargs: Any) -> Any:
        if compile_fx.V.aot_compilation is True:
            return original_inner(module, examples, *args, **kwargs)
        kind = "inference" if kwargs.get("is_inference") else "forward"
        graph = JitGraph(module, examples, "backward" if kwargs.get("is_backward") else kind)
        with guard(graph, None):
            compiled = original_inner(module, examples, *args, **kwargs)
        if (original_call := getattr(compiled, "current_callable", None)) is None:
            return compiled

        def first_call(inputs: list[Any]) -> Any:
            compiled.current_callable = original_call
            with guard(graph, list(inputs)):  # the call empties its list
                return original_call(inputs)

        compiled.current_callable = first_call
        return compiled

    with (
        mock.patch.object(torch._inductor, "aoti_compile_and_package", aoti),
        mock.patch.object(compile_fx, "_compile_fx_inner", inner),
    ):
        yield


def is_fault(error: Exception) -> bool:
    """False for the exceptions through which Dynamo steers itself."""
    return not isinstance(error, exc.RestartAnalysis | exc.SkipFrame)


def is_loadable(configs: dict[str, Any]) -> bool:
    """False for a package of sources, one without its weights, or one for another system."""
    options = torch._inductor.config.aot_inductor
    usual = {
        "package_cpp_only": False,
        "package_constants_in_so": True,
        "cross_target_platform": False,
    }
    return all(
        bool(configs.get(f"aot_inductor.{name}", getattr(options, name, value))) == value
        for name, value in usual.items()
    )
