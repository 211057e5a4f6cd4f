"""The guards that Dynamo lacks when one frame serves many blocks.

Dynamo checks each object by its type and contents, and assumes that it keeps its relations to other
objects. So it cannot tell `TABLE[self]` or `self is LAST` in one block from the same in another. It
also takes some different constants and functions for equal. These guards join Dynamo's own, in each
frame that a block compiles, so that its cache obeys them too.
"""

from __future__ import annotations

import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any
from unittest import mock

import torch
from torch._dynamo import guards
from torch._dynamo.variables.builder import VariableBuilder

_BY_EQUALITY = (guards.GuardBuilder.CONSTANT_MATCH, guards.GuardBuilder.EQUALS_MATCH)
_C_CALLABLES = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_VALUES = (type(None), int, float, complex, str, bytes, tuple, frozenset, slice, range)
# Dynamo itself checks which of these are the same, or knows them by their address or code.
_CHECKED = (torch.Tensor, type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
# Containers that belong to one owner, and that no program compares.
_PRIVATE = re.compile(
    r"(\._(modules|parameters|buffers|\w*hooks\w*)|__\)?|^L\['kwargs'\]|^G\['__builtins\w*'\])$"
)


@contextmanager
def adding_guards() -> Iterator[None]:
    """To the frames that this thread compiles. Only one thread may be in here at a time."""
    thread, outer = threading.get_ident(), guards.guard_manager_testing_hook_fn
    if getattr(outer, "adds_guards", False):
        yield
        return
    wrap = VariableBuilder.__call__
    callables: list[str] = []

    def note_callables(self: Any, value: Any) -> Any:
        if threading.get_ident() == thread and isinstance(value, _C_CALLABLES):
            callables.append(self.source.name)
        return wrap(self, value)

    def hook(manager: Any, scope: dict[str, Any], builder: Any) -> None:
        if threading.get_ident() == thread:
            _add_guards(scope, builder, set(callables))
            callables.clear()
        if outer:
            outer(manager, scope, builder)

    hook.adds_guards = True  # type: ignore[attr-defined]
    with (
        mock.patch.object(guards, "guard_manager_testing_hook_fn", hook),
        mock.patch.object(VariableBuilder, "__call__", note_callables),
    ):
        yield


def _add_guards(scope: dict[str, Any], builder: Any, callables: set[str]) -> None:
    namespace = {**guards._get_closure_vars(), "G": builder.scope["G"], "keys_of": _keys_of}

    def reader(expression: str) -> Callable[[dict[str, Any]], Any]:
        # Dynamo's names for values are Python expressions. Some copy a class's dict to look in it.
        if "dict." not in expression:
            expression = re.sub(r"\bdict(?=\(type\()", "", expression)
        return eval(f"lambda L: {expression}", namespace)  # type: ignore[no-any-return]

    def require(read: Callable[[dict[str, Any]], Any], otherwise: str) -> None:
        expected = read(scope)

        def holds(call: dict[str, Any]) -> bool:
            try:
                return (read(call) == expected) is True
            except (LookupError, AttributeError):
                return False

        builder.guard_manager.root.add_epilogue_lambda_guard(holds, [otherwise], None)

    values = {}
    for guard in builder.check_fn_manager.output_graph.guards:
        if re.search(r"\b[LG]\[", guard.name):
            try:
                values[guard.name] = value = reader(guard.name)(scope)
            except (LookupError, AttributeError):
                continue  # The name stands for no value, so no value was read by it.
            if guard.create_fn in _BY_EQUALITY and _has_equal_twin(value):
                require(reader(f"repr({guard.name})"), f"{guard.name} is {value!r}")
    # Some, such as `Tensor.sin`, have no guard at all, and bound ones none on their object.
    for name in sorted(callables):
        with suppress(LookupError, AttributeError, NameError):  # It was read by another frame.
            value = reader(name)(scope)
            is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | type | None)
            if is_bound or name not in values:
                require(reader(name), f"{name} is {value!r}")
    if names := _comparable(values):
        objects = reader(f"({', '.join(names)},)")
        require(
            lambda call: _which_are_same(objects(call)),
            "the block's objects are other ones, which `is` or a key of a dict may tell",
        )


def _has_equal_twin(value: Any) -> bool:
    """As 0.0 has -0.0, and `(1,)` has `(1.0,)`."""
    return type(value) in (complex, tuple, list) or (type(value) is float and value == 0)


def _comparable(values: dict[str, Any]) -> list[str]:
    """Expressions for the objects, and keys, of which two could be the same in another call."""
    names: list[str] = []
    key_types: set[type] = set()
    by_type = defaultdict(list)
    for name, value in sorted(values.items()):
        if _PRIVATE.search(name):
            continue
        keys = list(_keys_of(value)) if isinstance(value, dict | set | frozenset) else []
        if keys:
            names.append(f"*keys_of({name})")
            key_types.update(map(type, keys))
        if not isinstance(value, _VALUES):
            by_type[type(value)].append(name)
    for kind, found in by_type.items():
        if kind in key_types or (len(found) > 1 and not issubclass(kind, _CHECKED)):
            names += found
    return names


def _keys_of(container: Iterable[Any]) -> Iterator[Any]:
    for key in container:
        if isinstance(key, tuple):
            yield from _keys_of(key)
        elif not isinstance(key, _VALUES):
            yield key() if isinstance(key, weakref.ref) else key


def _which_are_same(objects: tuple[Any, ...]) -> list[int]:
    """For each object, the first place at which it stands."""
    first: dict[int, int] = {}
    return list(map(first.setdefault, map(id, objects), count()))
