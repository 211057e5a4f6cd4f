"""Guards on the objects that a function can reach, through the attribute names that it uses.

A value can be read only by a path of attributes and container items from the function or a global.
So guards on every item of a container that is reached, and on every attribute with a name that is
used, cover all reads. They cover some more, which at worst costs a needless trace.
"""

from __future__ import annotations

import gc
import os
import pickle
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._torch.basics import MODULE_INTERNALS
from .guards import ABSENT, Attribute, Class, Computed, Entry, Guard, Items, Keys, Members, Names

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, CodeType, FrameType}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def is_library(module: object) -> bool:
    """Whether it names part of Python, torch or NumPy, whose own state is no program's."""
    top = str(module).partition(".")[0]
    return top in ("torch", "numpy", "sympy") or top in sys.stdlib_module_names


class State:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.tensors: list[Tensor] = []
        self.strings: set[str] = set()  # Those that it may have looked up in a dict.
        self._names: set[str | CodeType] = set()
        self._seen: dict[int, Any] = {id(sys.modules): sys.modules}
        self._classes: dict[int, type] = {}  # By the id of their dicts.
        self._fully_read: set[int] = set()  # Objects, and the dicts of their attributes.
        self._entries: set[tuple[int, Any]] = set()
        self._queue: list[tuple[Any, str]] = []
        # For each name that no line has used yet, how to guard the attributes that have it.
        self._waiting: dict[str | CodeType, list[Callable[[], object]]] = defaultdict(list)

    def reach(self, value: Any, label: str) -> None:
        self._queue.append((value, label))
        self._drain()

    def use(self, names: Iterable[str | CodeType]) -> None:
        """Guard the attributes of these names, on the objects reached so far and from now on.

        Code that runs counts as a name: that of the variables of the functions that have it.
        """
        for name in names:
            self._use(name)
        self._drain()

    def _use(self, name: str | CodeType) -> None:
        self._names.add(name)
        for add in self._waiting.pop(name, ()):
            add()

    def read_entry(self, table: dict[str, Any], name: str) -> Any:
        self._entry(table, name, name)
        self._drain()
        return table.get(name)

    def ignore(self, value: Any) -> None:
        """Put no guard on the contents of this."""
        self._seen[id(value)] = value

    def was_reached(self, value: Any) -> bool:
        """What was not is younger than the call."""
        return id(value) in self._seen

    def read_all_of(self, values: list[Any]) -> None:
        """Guard all attributes of these objects."""
        for value in values:
            if self.was_reached(value) and id(value) not in self._fully_read:
                self._fully_read.add(id(value))
                for table in map(_dict_of, [value, *filter(_is_users, type(value).__mro__)]):
                    self._fully_read.add(id(table))
                    for name, item in list(table.items()):
                        add = partial(self._entry, table, name, name)
                        if type(item) is FunctionType:
                            self._when_used(item.__code__, add)
                        elif name[:2] != "__" and name not in MODULE_INTERNALS:
                            add()
                for base in type(value).__mro__:
                    self.use(vars(base).get("__slots__", ()))
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            value, label = self._queue.pop()
            if type(value) is str:
                self.strings.add(value)
                self._use(value)  # It may be given to `getattr`.
            elif type(value) not in _ATOMS and value is not ABSENT and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, label)

    def _add(self, guard: Guard) -> None:
        self.guards.append(guard)
        self._queue.append((guard.value, guard.label))

    def _entry(self, table: dict[Any, Any], key: Any, label: str) -> None:
        if (id(table), key) not in self._entries:
            self._entries.add((id(table), key))
            self._add(Entry(table, key, label, self._classes.get(id(table))))

    def _when_used(self, name: str | CodeType, add: Callable[[], object]) -> None:
        if name in self._names:
            add()
        else:
            self._waiting[name].append(add)

    def _attributes(
        self, table: dict[str, Any], label: str, *, closed: bool = True, ignore: Container[str] = ()
    ) -> None:
        """If `closed`, a new attribute counts as a change, since a lookup may have missed it."""
        if closed:
            names = Names(table, None, label, self._classes.get(id(table)))
            used, fully_read = self._names, self._fully_read
            names.is_used = lambda name: name in used or id(table) in fully_read or name[:2] == "__"
            self.guards.append(names)
        for name, value in list(table.items()):
            add = partial(self._entry, table, name, name)
            if name in ignore:
                continue
            if not str(name).startswith("__") or name == "__wrapped__":
                self._when_used(name, add)
            elif type(value) is FunctionType:  # Python calls these without a line that names them.
                self._when_used(value.__code__, add)

    def _visit(self, value: Any, label: str) -> None:
        # Not `isinstance`, which would run a proxy's own code.
        kind = type(value)
        if issubclass(kind, ModuleType):
            if not is_library(vars(value).get("__name__")):
                # Every layer's call uses these names, which a lazy package has for large tables.
                closed = vars(value).get("__name__") != "__main__"
                self._attributes(vars(value), label, closed=closed, ignore=MODULE_INTERNALS)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
            self._attributes(_dict_of(value), label)
        elif kind is FunctionType:
            self._attributes(vars(value), label)
            self._when_used(value.__code__, partial(self._visit_function, value))
        else:
            self._visit_contents(value, label)
            self._visit_instance(value, label)

    def _visit_class(self, kind: type) -> None:
        # The tracer itself replaces methods of `nn.Module`.
        if kind.__flags__ & _HEAP_TYPE and kind is not nn.Module:
            table = _dict_of(kind)
            self._classes[id(table)] = kind
            if _is_users(kind) or issubclass(kind, nn.Module):
                self._attributes(table, kind.__name__)
            self._queue += [(base, base.__name__) for base in kind.__bases__]

    def _visit_function(self, function: FunctionType) -> None:
        names = function.__code__.co_freevars
        if _is_users_code(function):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._add(Attribute(function, name, function.__name__))
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._add(Attribute(cell, "cell_contents", name))

    def _visit_instance(self, value: Any, label: str) -> None:
        kind = type(value)
        if kind.__dictoffset__ and kind is not OrderedDict:
            self._attributes(_dict_of(value), label)
        if kind.__flags__ & _HEAP_TYPE:
            self.guards.append(Class(value, None, label))
            self._queue.append((kind, kind.__name__))
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType:
                    self._when_used(name, partial(self._slot, value, name))

    def _slot(self, owner: Any, name: str) -> None:
        self._add(Attribute(owner, name, name))

    def _visit_contents(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self.guards.append(Keys(value, None, label))
            for key in dict.keys(value):
                if type(key) is str:
                    self._use(key)
                else:
                    self._queue.append((key, label))
                self._entry(value, key, key if label[:1] == "_" and type(key) is str else label)
            if issubclass(kind, OrderedDict) and len(value) > 1:  # It keeps its order elsewhere.
                self._add(Computed(partial(tuple, value), None, label))
        elif issubclass(kind, list):
            self._add(Items(value, None, label))
        elif issubclass(kind, set):
            self._add(Members(value, None, label))
        elif accessors := _accessors(value):
            self._add(Computed(*accessors, label))
        elif issubclass(kind, weakref.ref):
            self._queue.append((weakref.ref.__call__(value), label))
        elif issubclass(kind, Iterator):
            return  # Taking from one is refused.
        elif issubclass(kind, tuple | frozenset):
            self._queue += [(item, label) for item in value]
        elif not _is_python_class(kind):
            # Bound methods, partials, properties, caches and so on.
            own = _dict_of(value)
            self._queue += [(item, label) for item in gc.get_referents(value) if item is not own]


def behind(values: list[Any], names: set[str]) -> list[Any]:
    """These objects, and those that a chain of attributes with these names leads to."""
    found = {id(value): value for value in values}
    for value in (queue := list(found.values())):
        table = {} if issubclass(type(value), ModuleType) else _dict_of(value)
        for members in (table, table.get("_modules", {}) if isinstance(value, nn.Module) else {}):
            for item in (members[name] for name in names if name in members):
                if id(item) not in found:
                    found[id(item)] = item
                    queue.append(item)
    return queue


def _accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any] | None] | None:
    """How to read the state of an object that is written in C, and how to put it back."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, deque | bytearray):
        return partial(tuple, value), lambda old: (value.clear(), value.extend(old))
    if kind is ContextVar:
        return partial(value.get, None), None
    if issubclass(kind, threading.local):
        return (
            lambda: tuple(vars(value).items()),
            lambda old: (vars(value).clear(), vars(value).update(old)),
        )
    if issubclass(kind, random.SystemRandom):
        return partial(os.urandom, 8), None
    if issubclass(kind, random.Random):
        return value.getstate, value.setstate
    if numpy and issubclass(kind, numpy.ndarray):
        return (
            lambda: (value.shape, value.tobytes()),
            lambda old: numpy.copyto(value, numpy.frombuffer(old[1], value.dtype).reshape(old[0])),
        )
    if numpy and kind.__module__.startswith("numpy.random"):
        bits = getattr(value, "_bit_generator", value)
        if isinstance(bits, numpy.random.BitGenerator):
            return (
                lambda: pickle.dumps(bits.state),
                lambda old: setattr(bits, "state", pickle.loads(old)),
            )
    return None


def _dict_of(value: Any) -> dict[str, Any]:
    if issubclass(type(value), type):
        (table,) = gc.get_referents(vars(value))  # The dict behind the read-only view.
        return table  # type: ignore[no-any-return]
    try:
        table = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return table if isinstance(table, dict) else {}


def _is_python_class(kind: type) -> bool:
    """Whether its instances hold nothing but attributes."""
    return all(base is object or not base.__flags__ & _IMMUTABLE_TYPE for base in kind.__mro__)


def _is_users(kind: type) -> bool:
    return not is_library(kind.__module__)


def _is_users_code(function: FunctionType) -> bool:
    return not is_library(function.__globals__.get("__name__"))
