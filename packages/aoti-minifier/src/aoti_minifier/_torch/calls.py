"""Compares calls of a Python function in eager mode and as Dynamo or export traced it.

Neither of the two computes anything itself, so results agree but for the odd fast path.
"""

from __future__ import annotations

import logging
import math
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._case.records import MASKED, Record, difference
from .accelerator import seed_generators

SAMPLED, MOST_VALUES, DEEPEST = 128, 50_000, 40
_PLAIN = type(None), bool, int, float, str
_BOOKKEEPING = "dynamo", "compile", "hook"
_MODULE_PARTS = "_parameters", "_buffers", "_modules"


def reachable(value: Any, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in an object, each with the expression that gives it."""
    if isinstance(value, (torch.Tensor, *_PLAIN)):
        yield path, value
        return
    if (
        isinstance(value, ModuleType | logging.Logger)
        or id(value) in seen
        or depth > DEEPEST
        or len(seen) > MOST_VALUES
    ):
        return
    seen.add(id(value))
    if isinstance(value, type | FunctionType):
        for name, item in _variables(value) if _is_users(value) else ():
            yield from reachable(item, name, seen, depth + 1)
        return
    yield from reachable(type(value), path, seen, depth + 1)
    parts: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        keys = [repr(k) if isinstance(k, _PLAIN) else f"#{i}" for i, k in enumerate(value)]
        parts = [(f"[{key}]", item) for key, item in zip(keys, value.values(), strict=True)]
    elif isinstance(value, list | tuple):
        parts = [(f"[{index}]", item) for index, item in enumerate(value[:MOST_VALUES])]
    elif type(value).__module__ == "numpy":
        parts = [(".tolist()", value.ravel()[:SAMPLED].tolist())] if hasattr(value, "ravel") else []
    if isinstance(value, Mapping | list | tuple):
        yield f"len({path})", len(value)
    for name, item in list(getattr(value, "__dict__", {}).items()):
        if name in _MODULE_PARTS and isinstance(value, torch.nn.Module):
            parts += [(f".{key}", inner) for key, inner in item.items()]
        elif not (name.startswith("_") and any(word in name for word in _BOOKKEEPING)):
            parts.append((f".{name}", item))
    for suffix, item in parts:
        yield from reachable(item, path + suffix, seen, depth + 1)


def _is_users(code: type | FunctionType) -> bool:
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    is_library = (
        "-packages" in file or str(code.__module__).split(".")[0] in sys.stdlib_module_names
    )
    return not is_library


def _variables(code: Any) -> Iterator[tuple[str, Any]]:
    """The globals and the closure of a function, or the members of a class."""
    if isinstance(code, type):
        members = [(n, x) for n, x in vars(code).items() if callable(x) or not n.startswith("_")]
        yield from ((f"{code.__name__}.{name}", x) for name, x in members)
        yield from ((base.__name__, base) for base in code.__bases__)
    elif hasattr(code, "__code__"):
        names = [name for name in code.__code__.co_names if name in code.__globals__]
        yield from ((name, code.__globals__[name]) for name in names)
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                yield name, cell.cell_contents


def surroundings(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """What a call can read and change: its arguments, its object, its closure and its globals."""
    roots = {f"args[{index}]": value for index, value in enumerate(args)} | dict(kwargs)
    function = getattr(function, "__wrapped__", function)
    roots["self"] = getattr(function, "__self__", function)
    roots = dict(_variables(function)) | roots
    seen: set[int] = set()
    return {p: v for name, root in roots.items() for p, v in reachable(root, name, seen)}


def summary(value: Any) -> Any:
    """A value in a few numbers, as JSON takes them."""
    if not isinstance(value, torch.Tensor):
        # Subclasses, such as numpy's floats and enums, become the plain type.
        plain = next((kind(value) for kind in _PLAIN[1:] if isinstance(value, kind)), None)
        return plain if type(plain) is not float or math.isfinite(plain) else str(plain)
    if torch.nn.parameter.is_lazy(value):
        return None
    kind = f"{value.dtype} {list(value.shape)}" if not value.is_nested else str(value.dtype)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta or value.is_nested:
        return {"kind": kind, "values": [], "mean": 0.0, "scale": 0.0}
    value = value.dequantize() if value.is_quantized else value
    flat = value.detach().to_dense().resolve_conj().flatten().cpu()
    flat = (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).double()
    sample = flat[:: flat.numel() // SAMPLED + 1].tolist()
    sizes = flat.nan_to_num(0, 0, 0).abs()
    mean, scale = (float(x.mean().nan_to_num(0)) for x in (sizes, sizes * (sizes < MASKED)))
    return {"kind": kind, "values": [*map(summary, sample)], "mean": mean, "scale": scale}


def summaries(values: dict[str, Any]) -> dict[str, Any]:
    return {path: summary(value) for path, value in values.items()}


def record(function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Record, Any]:
    """Call `run`, which stands for `function`. Returns all it did, and its result or its error."""
    sources = surroundings(function, args, kwargs)
    # Attention's fast path, which only eager mode takes, gives other values for padding.
    fast, draws = torch.backends.mha.get_fastpath_enabled(), _numpy_draws()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        result = run(*args, **kwargs)
    except Exception as error:
        return _failed(error), error
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
    if draws != _numpy_draws():
        return Record(skipped="Dynamo replaces numpy's random numbers by torch's"), result
    outputs = dict(reachable(result, "result", set()))
    gradients, state = _gradients(outputs, sources), surroundings(function, args, kwargs)
    return Record(summaries(outputs), gradients, summaries(state)), result


def _failed(error: Exception) -> Record:
    line = next((line for line in str(error).splitlines() if line.strip()), "")
    return Record(error=f"{type(error).__name__}: {line}")


def _numpy_draws() -> str:
    generator = sys.modules.get("numpy.random")
    return str([(state := generator.get_state())[1][0], *state[2:]]) if generator else ""


def _gradients(outputs: dict[str, Any], sources: dict[str, Any]) -> dict[str, Any] | None:
    roots = [x for x in outputs.values() if getattr(x, "grad_fn", None) is not None]
    wanted = {path: x for path, x in sources.items() if getattr(x, "requires_grad", False)}
    if not (roots and wanted):
        return {}
    try:
        seeds = [torch.arange(1, x.numel() + 1).sin().view(x.shape).to(x) for x in roots]
        found = torch.autograd.grad(
            roots, [*wanted.values()], seeds, retain_graph=True, materialize_grads=True
        )
    except RuntimeError:  # the function has run its backward already, or cannot run it twice
        return None
    return summaries(dict(zip(wanted, found, strict=True)))


def outputs_of(module: Any, args: Any, kwargs: Any) -> Record:
    """What an exported program keeps of a call: its outputs, and its changes to the inputs."""
    seed_all()
    with torch.no_grad():
        result = module(*args, **kwargs)
    return Record(_tensors("result", result), state=_tensors("args", args))


def _tensors(name: str, tree: Any) -> dict[str, Any]:
    leaves = enumerate(pytree.tree_leaves(tree))
    return {f"{name}[{index}]": summary(x) for index, x in leaves if isinstance(x, torch.Tensor)}


def seed_all() -> None:
    random.seed(0)
    seed_generators()


def replay(saved: dict[str, Any], traced: bool) -> Iterator[Record]:
    """`saved` has the options of `compile` or `export`, and pickled `calls`.

    A call is the function in its state at the time, its arguments, and whether grad mode was on.
    """
    given = [pickle.loads(call) for call in saved["calls"]]
    for function, args, kwargs, grad in given:
        # Dynamo's cache belongs to a function's code, of which each copy has its own.
        function = given[0][0] if isinstance(function, FunctionType) else function
        if "compile" in saved:
            run = torch.compile(function, backend="eager", **saved["compile"])
            seed_all()
            with torch.set_grad_enabled(grad):
                yield record(function, run if traced else function, args, kwargs)[0]
            continue
        try:
            if traced:
                function = torch.export.export(function, args, kwargs, **saved["export"]).module()
        except Exception as error:
            yield _failed(error)
        else:
            yield outputs_of(function, args, kwargs)


def main(path: Path) -> int:
    """Returns 1 while the fault is there, and 0 once it is gone."""
    saved = pickle.loads(path.read_bytes())
    eager, traced = (list(replay(saved, mode)) for mode in (False, True))
    for number, pair in enumerate(zip(eager, traced, strict=True), 1):
        if found := difference(*pair):
            print(f"call {number} differs from eager: {found}")
            return 1
    print("passed: the traced function agrees with eager")
    return 0
