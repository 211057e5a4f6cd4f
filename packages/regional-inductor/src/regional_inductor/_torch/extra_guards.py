"""The guards that Dynamo lacks when one frame serves many blocks.

Dynamo checks each object by its type and contents, and assumes that it keeps its relations to other
objects. So it cannot tell `TABLE[self]` or `self is LAST` in one block from the same in another. It
also takes some different constants and functions for equal. These guards join Dynamo's own, in each
frame that a block compiles, so that its cache obeys them too.
"""

from __future__ import annotations

import functools
import random
import re
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import guards, trace_rules
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import VariableBuilder

from .._guards import facts
from .._guards.check import Check, Guard, same
from .._guards.describe import C_CALLABLES, NotPortableError, is_bound
from . import floats, translation
from .translation import Read, expression

_BY_EQUALITY = (guards.GuardBuilder.CONSTANT_MATCH, guards.GuardBuilder.EQUALS_MATCH)
_UNREADABLE = (LookupError, AttributeError, NameError, TypeError, SyntaxError)
_DIFFERENT = "the block's code, constants or objects are other ones"
_VALUES = (type(None), int, float, complex, str, bytes, tuple, frozenset, slice, range)
# Dynamo itself checks which of these are the same, or knows them by their address or code.
_CHECKED = (torch.Tensor, type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
# Containers that belong to one owner, and that no program compares.
_PRIVATE = re.compile(
    r"(\._(modules|parameters|buffers|\w*hooks\w*)|__\)?|^L\['kwargs'\]|^G\['__builtins\w*'\])$"
)


class _Hooks:
    """Patches torch for as long as any thread is in `compiling_block`."""

    def __init__(self) -> None:
        self._lock, self._patches = threading.Lock(), ExitStack()
        # For each such thread, the names of the objects that its present frame has read.
        self._read: dict[int, set[str]] = {}

    @contextmanager
    def compiling_block(self) -> Iterator[None]:
        """This thread's frames get the guards, have their floats checked, and donate no buffer."""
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
        from torch._functorch._aot_autograd import autograd_cache, graph_compile

        wrap, outer = VariableBuilder.__call__, guards.guard_manager_testing_hook_fn

        def note(builder: Any, value: Any) -> Any:
            read = self._read.get(threading.get_ident())
            if read is not None and not issubclass(type(value), _VALUES):
                read.add(builder.source.name)
            return wrap(builder, value)

        compile_graph = OutputGraph.call_user_compiler

        def check_floats(output: Any, module: Any, *args: Any) -> Any:
            if threading.get_ident() in self._read:
                output.regional_floats = floats.keep_or_restart(module.graph)
            return compile_graph(output, module, *args)

        donated = graph_compile.collect_bw_donated_buffer_idxs

        def donate_nothing(*args: Any) -> list[int]:
            """A backward that is compiled ahead cannot know whether it gets `retain_graph`."""
            return [] if threading.get_ident() in self._read else donated(*args)

        def hook(manager: Any, scope: dict[str, Any], builder: Any) -> None:
            if (read := self._read.get(threading.get_ident())) is not None:
                manager.regional_traced = _add_guards(scope, builder, read)
                read.clear()
            if outer:
                outer(manager, scope, builder)

        for owner, name, replacement in (
            (VariableBuilder, "__call__", note),
            (OutputGraph, "call_user_compiler", check_floats),
            (graph_compile, "collect_bw_donated_buffer_idxs", donate_nothing),
            (guards, "guard_manager_testing_hook_fn", hook),
        ):
            self._patches.enter_context(mock.patch.object(owner, name, replacement))
        # A graph that cannot be hashed is cached under a random key. Before torch 2.16 that is from
        # Python's generator, so after the same seed another graph would find this one's code.
        if hasattr(autograd_cache, "random"):
            unseeded = mock.patch.object(autograd_cache, "random", random.SystemRandom())
            self._patches.enter_context(unseeded)


compiling_block = _Hooks().compiling_block


@dataclass(frozen=True)
class Traced:
    """A frame's own check, if it has one, and why it cannot go to another process, if not."""

    check: Check | None
    obstacle: str
    literals: frozenset[str] = frozenset()


def namespace_for(globals_: dict[str, Any]) -> dict[str, Any]:
    return {**facts.namespace(), "G": globals_, "keys_of": _keys_of, "same": same}


def _add_guards(scope: dict[str, Any], builder: Any, seen: set[str]) -> Traced:
    graph, namespace = builder.check_fn_manager.output_graph, namespace_for(builder.scope["G"])

    @functools.cache
    def read(text: str) -> Any:
        return eval(text, namespace, {"L": scope})

    values = {}
    # Dynamo has no guard at all on some of what it reads, such as a second way to the same object.
    for name in sorted(map(expression, {guard.name for guard in graph.guards} | seen)):
        if re.search(r"\b[LG]\[", name):
            # A name may stand for no value, or belong to a frame that Dynamo gave up.
            with suppress(*_UNREADABLE):
                values[name] = read(name)
    traced = list(graph.tracing_context.traced_code)
    extra = [*_value_guards(graph, values, read), *_code_guards(traced, values, read)]
    try:
        if graph.compile_subgraph_reason.graph_break or "function" not in scope:
            raise NotPortableError("it has a graph break")
        own = [*translation.state_guards(graph), *translation.translate(graph, read), *extra]
        check = Check(_each_once(own), namespace, scope)
        result = Traced(check, _untraced_function(values), frozenset(_literals(traced)))
    except (NotPortableError, *_UNREADABLE) as error:
        check, result = Check(extra, namespace, scope), Traced(None, str(error))
    # Dynamo's cache must refuse every call that a block refuses.
    builder.guard_manager.root.add_epilogue_lambda_guard(check.accepts, [_DIFFERENT], None)
    return result


def _each_once(guards: Iterable[Guard]) -> list[Guard]:
    return list({guard.expression: guard for guard in guards}.values())


def _value_guards(graph: Any, values: dict[str, Any], read: Read) -> Iterator[Guard]:
    guarded = {expression(guard.name) for guard in graph.guards}
    by_equality = {expression(g.name) for g in graph.guards if g.create_fn in _BY_EQUALITY}
    symbols = set(map(expression, getattr(graph, "regional_floats", ())))
    for name, value in values.items():
        is_loose = type(value) is float and name not in by_equality and name not in symbols
        if is_loose or (name in by_equality and _has_equal_twin(value)):
            yield Guard(f"repr({name})", repr(value))
        elif isinstance(value, C_CALLABLES):
            if is_bound(value) or name not in guarded:
                yield Guard(name, value)
        elif type(value) is OrderedDict and len(value) > 1:
            yield from translation.key_guards(name, read, ordered=True)
    if names := _comparable(values):
        text = f"same(({', '.join(names)},))"
        yield Guard(text, read(text))


def _code_guards(traced: list[CodeType], values: dict[str, Any], read: Read) -> Iterator[Guard]:
    """Dynamo takes a class's methods for fixed, and some functions too."""
    was_traced = set(map(id, traced))
    classes: dict[type, str] = {}
    for name, value in values.items():
        if type(value) in (FunctionType, MethodType):
            if id(getattr(value, "__code__", None)) in was_traced:
                yield Guard(f"{name}.__code__", value.__code__, by_identity=True)
        elif isinstance(value, type):
            classes.setdefault(value, name)
        else:
            classes.setdefault(type(value), f"type({name})")
    for kind, name in classes.items():
        members = {key: member for base in kind.__mro__[::-1] for key, member in vars(base).items()}
        for key, member in members.items():
            getter = {property: ".fget", functools.cached_property: ".func"}.get(type(member), "")
            if getter or type(member) in (FunctionType, staticmethod, classmethod):
                function = getattr(member, getter[1:] or "__func__", member)
                if id(getattr(function, "__code__", None)) in was_traced and key.isidentifier():
                    text = f"{name}.{key}{getter}.__code__"
                    yield Guard(text, read(text), by_identity=True)


def _untraced_function(values: dict[str, Any]) -> str:
    for value in values.values():
        is_allowed = type(value) is FunctionType and trace_rules.is_callable_allowed(value)
        if is_allowed and (value.__module__ or "").partition(".")[0] not in ("torch", "einops"):
            return f"no guard covers what {value.__qualname__} reads, as it is allow_in_graph"
    return ""


def _literals(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _literals(constant.co_consts)
        elif isinstance(constant, tuple | frozenset):
            yield from _literals(constant)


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
