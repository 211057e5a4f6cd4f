"""Loading an exported program, with errors that say what is missing."""

from __future__ import annotations

import logging
import operator
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._case.case import Setup
from .._case.environment import environment_fault, never_release
from .._case.pt2_file import graph_json
from .._common.modules import ModuleError, load_module
from .._common.text import error_line
from .._errors import InputError
from .accelerator import keeping_generators


def import_modules(setup: Setup) -> None:
    sys.path += [path for path in setup.paths if path not in sys.path]
    for name in setup.imports:
        file = setup.import_files.get(name)
        if file and name in sys.modules:
            # Settings and saved classes find the module by its name, so it cannot take another.
            loaded = getattr(sys.modules[name], "__file__", None)
            if not loaded or Path(loaded).resolve() != Path(file).resolve():
                raise InputError(
                    f"cannot import {file}: another module named {name} is loaded already "
                    f"({loaded or 'built in'}); rename the file"
                )
        try:
            load_module(file or name)
        except ModuleError as error:
            raise InputError(str(error)) from error


@contextmanager
def restoring_state() -> Iterator[None]:
    """Undo what a case does to the user's process: its variables, paths, seeds and precision."""
    path, precision = list(sys.path), torch.get_float32_matmul_precision()
    try:
        with mock.patch.dict(os.environ), keeping_generators():
            yield
    finally:
        sys.path[:] = path
        if torch.get_float32_matmul_precision() != precision:
            torch.set_float32_matmul_precision(precision)


def check_names(path: Path) -> None:
    """Raise unless the operators and classes that the program names are registered."""
    text = graph_json(path).decode(errors="replace")
    for name in sorted(set(re.findall(r'"target": ?"torch\.ops\.([\w.]+)"', text))):
        try:
            operator.attrgetter(name)(torch.ops)
        except AttributeError:
            raise InputError(
                f"the operator {name} is not registered; pass --import with the module that "
                "defines it"
            ) from None
    for name in sorted(set(re.findall(r'\\"type\\": ?\\"([^"\\]+)\\"', text))):
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            module = name.rpartition(".")[0]
            likely = f", probably --import {module}" if module not in ("", "__main__") else ""
            raise InputError(
                f"the input or output class {name} is not registered; pass --import with the "
                f"module that registers it{likely}"
            )


def load(path: Path) -> ExportedProgram:
    check_names(path)
    # Torch logs the real cause, and raises an error that points to the log.
    logged: list[logging.LogRecord] = []
    logger = logging.getLogger("torch.export")

    def keep(record: logging.LogRecord) -> bool:
        logged.append(record)
        return False

    logger.addFilter(keep)
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        causes = [record.exc_info[1] for record in logged if record.exc_info]
        cause = next(filter(None, causes), error)
        raise InputError(f"torch cannot load the program: {error_line(cause)}") from error
    finally:
        logger.removeFilter(keep)
    require_inputs(program)
    return program


def require_inputs(program: ExportedProgram) -> None:
    if program.example_inputs is None:
        raise InputError("the program has no example inputs; set its `example_inputs` and save it")
    leaves = pytree.tree_leaves(program.example_inputs)
    if any(isinstance(x, torch.Tensor) and x.device.type == "meta" for x in leaves):
        raise InputError("the program's example inputs are meta tensors, which hold no values")


def modules_behind(
    graph: torch.fx.GraphModule, structures: Any = (), *, with_main: bool = False
) -> list[str]:
    """The modules of this process that define a graph's custom operators, or these classes."""
    owners = []
    for module in graph.modules():
        for node in getattr(getattr(module, "graph", None), "nodes", ()):
            if isinstance(node.target, torch._ops.OpOverload):
                definition = OPDEFS.get(node.target.name())
                owners.append(getattr(definition, "_init_fn", None))
    pending = list(structures)
    while pending:
        structure = pending.pop()
        owners.append(structure.type)
        pending += structure.children()
    names = {getattr(owner, "__module__", "builtins") for owner in owners}
    known = {"torch", "" if with_main else "__main__", *sys.stdlib_module_names}
    return sorted(name for name in names if name.partition(".")[0] not in known)


def save(program: object, path: Path) -> list[str]:
    """Save a program that is in memory, and return the modules that loading it needs."""
    if not isinstance(program, ExportedProgram):
        kind = type(program).__name__
        raise InputError(f"expected an ExportedProgram or the path of one, not a {kind}")
    require_inputs(program)
    try:
        with path.open("wb") as file:
            torch.export.save(program, file)
    except Exception as error:
        if fault := environment_fault(error):
            never_release(error)
        raise InputError(f"torch cannot save the program: {fault or error}") from error
    return modules_behind(program.graph_module, program.call_spec)
