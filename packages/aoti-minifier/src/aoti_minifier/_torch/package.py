"""Runs and judges an AOTInductor package inside the user's own process."""

from __future__ import annotations

import io
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram

from . import harness, loading
from .judge import Judge

original_compile = torch._inductor.aoti_compile_and_package


def is_program(value: object) -> bool:
    return isinstance(value, ExportedProgram) and value.example_inputs is not None


def run_package(
    program: ExportedProgram, package: Any, configs: dict[str, Any], accuracy: bool
) -> harness.Report | None:
    """Load and run a package on copies of the inputs. Reports results that are not eager's."""
    with torch.no_grad(), loading.restoring_state(), tempfile.TemporaryDirectory() as folder:
        if isinstance(package, io.IOBase):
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


def is_loadable(package: Any, configs: dict[str, Any]) -> bool:
    """False for one of sources, without its weights, for another system or in a write-only file."""
    if isinstance(package, io.IOBase) and not package.readable():
        return False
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
