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
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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


class _Hooks:
    """Patches Dynamo for as long as any thread is in `adding_guards`."""

    def __init__(self) -> None:
        self._lock, self._patches = threading.Lock(), ExitStack()
        # For each such thread, the names of the objects that its present frame has read.
        self._read: dict[int, set[str]] = {}

    @contextmanager
    def adding_guards(self) -> Iterator[None]:
        """To the frames that this thread compiles."""
        thread = threading.get_ident()
        if thread in self._read:
            yield
            return
        with self._lock:
            if not self._read:
                self._install()
            self._read[thread] = set()
        try:
            yield
        finally:
            with self._lock:
                del self._read[thread]
                if not self._read:
                    self._patches.close()

    def _install(self) -> None:
        wrap, outer = VariableBuilder.__call__, guards.guard_manager_testing_hook_fn

        def note(builder: Any, value: Any) -> Any:
            read = self._read.get(threading.get_ident())
            if read is not None and not issubclass(type(value), _VALUES):
                read.add(builder.source.name)
            return wrap(builder, value)

        def hook(manager: Any, scope: dict[str, Any], builder: Any) -> None:
            if (read := self._read.get(threading.get_ident())) is not None:
                _add_guards(scope, builder, read)
                read.clear()
            if outer:
                outer(manager, scope, builder)

        self._patches.enter_context(mock.patch.object(VariableBuilder, "__call__", note))
        self._patches.enter_context(
            mock.patch.object(guards, "guard_manager_testing_hook_fn", hook)
        )


adding_guards = _Hooks().adding_guards


def _add_guards(scope: dict[str, Any], builder: Any, read: set[str]) -> None:
    namespace = {**guards._get_closure_vars(), "G": builder.scope["G"], "keys_of": _keys_of}

    def reader(expression: str) -> Callable[[dict[str, Any]], Any]:
        # Dynamo's names for values are Python expressions. Some copy a class's dict to look in it.
        if "dict." not in expression:
            expression = re.sub(r"\bdict(?=\(type\()", "", expression)
        return eval(f"lambda L: {expression}", namespace)  # type: ignore[no-any-return]

    def require(fact: Callable[[dict[str, Any]], Any], otherwise: str) -> None:
        expected = fact(scope)

        def holds(call: dict[str, Any]) -> bool:
            try:
                return (fact(call) == expected) is True
            except (LookupError, AttributeError):
                return False

        builder.guard_manager.root.add_epilogue_lambda_guard(holds, [otherwise], None)

    own = builder.check_fn_manager.output_graph.guards
    guarded = {guard.name for guard in own}
    by_equality = {guard.name for guard in own if guard.create_fn in _BY_EQUALITY}
    values = {}
    # Dynamo has no guard at all on some of what it reads, such as a second way to the same object.
    for name in sorted(guarded | read):
        if re.search(r"\b[LG]\[", name):
            # A name may stand for no value, or belong to a frame that Dynamo gave up.
            with suppress(LookupError, AttributeError, NameError, TypeError, SyntaxError):
                values[name] = reader(name)(scope)
    for name, value in values.items():
        if name in by_equality and _has_equal_twin(value):
            require(reader(f"repr({name})"), f"{name} is {value!r}")
        elif isinstance(value, _C_CALLABLES):
            is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | type | None)
            if is_bound or name not in guarded:
                require(reader(name), f"{name} is {value!r}")
        elif type(value) is OrderedDict and len(value) > 1:
            require(reader(f"list(map(hash, {name}))"), f"{name} has its keys in the same order")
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
        elif issubclass(kind, torch.Tensor | FunctionType):
            names += _global_and_local({name: values[name] for name in found})
    return names


def _global_and_local(values: dict[str, Any]) -> list[str]:
    """Dynamo knows a function by its code, and never guards that a global is also a local."""
    alike = defaultdict(list)
    for name, value in values.items():
        alike[id(getattr(value, "__code__", value))].append(name)
    mixed = (names for names in alike.values() if len({"G[" in name for name in names}) == 2)
    return [name for names in mixed for name in names]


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
