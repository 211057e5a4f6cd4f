"""Inductor's code for a CPU with its built libraries, in a form that loads without a compiler."""

from __future__ import annotations

import ast
import importlib.util
import os
import tempfile
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import torch

from .._guards.describe import NotPortableError

_BUILDERS = {"async_compile", "CppWrapperCodeCache"}


def pack(graph: Any) -> dict[str, Any]:
    """The wrapper of a `CompiledFxGraph`, less the statements that build kernels, and those."""
    from torch._inductor.codecache import PyCodeCache

    names = vars(PyCodeCache.load_by_key_path(graph.cache_key, graph.write_to_disk(), attrs={}))
    needed, kept, libraries = {"call"}, [], {}
    for statement in reversed(ast.parse(graph.source_code).body):
        defined, used = _defined(statement), _used(statement)
        if used & _BUILDERS:
            for name in defined & needed:
                if not isinstance(kernel := names[name], BuiltinFunctionType):
                    raise NotPortableError(f"the kernel {name} is not in a library of its own")
                file: Any = kernel.__self__
                libraries[name] = kernel.__name__, Path(file.__file__).read_bytes()
        elif defined & needed or isinstance(statement, ast.Import | ast.Expr):
            needed |= used
            kept.append(statement)
    source = ast.unparse(ast.Module(kept[::-1], []))
    return {"source": source, "libraries": libraries, "constants": dict(graph.constants or {})}


def unpack(packed: dict[str, Any]) -> Any:
    """The wrapper's function, which takes a list of inputs and empties it."""
    names = {name: _load(*library) for name, library in packed["libraries"].items()}
    exec(compile(packed["source"], "<loaded block>", "exec"), names)
    names |= packed["constants"]
    call = names["call"]

    def boxed(inputs: list[Any]) -> Any:
        return call(inputs)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def _load(function: str, library: bytes) -> Any:
    # Inductor's libraries find a function of torch's through this, as Inductor itself arranges.
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    with tempfile.TemporaryDirectory(prefix="regional-") as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(library)
        spec = importlib.util.spec_from_file_location(f"{path.parent.name}.{function}", path)
        assert spec
        return getattr(importlib.util.module_from_spec(spec), function)


def _defined(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign(targets):
            return {name for target in targets for name in _used(target)}
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name for alias in aliases}
    return set()


def _used(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
