"""Places in Python's state that a trace depends on, and whether they still hold what they did."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from operator import is_
from typing import Any

import torch

from .._drivers import native_guard_check

ABSENT: Any = object()


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell them apart, except by `is` on a number, string or tuple."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (tuple, torch.Size):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float | complex):
        return repr(a) == repr(b)  # By text, 0.0 is not -0.0 and NaN is NaN.
    return type(a) in (int, str, bytes, frozenset, torch.device) and bool(a == b)


def similar(a: Any, b: Any, *, tensors: bool, depth: int = 4) -> bool:
    """Whether they have the same structure and constants. With `tensors`, these may differ."""
    if same(a, b) or type(a) is not type(b) or not depth:
        return same(a, b)
    if isinstance(a, torch.Tensor):
        return tensors and (a.shape, a.dtype) == (b.shape, b.dtype)
    if isinstance(a, weakref.ref):
        return tensors
    if not isinstance(a, list | tuple):
        a, b = (x if isinstance(x, dict) else getattr(x, "__dict__", None) for x in (a, b))
        if not a or not b or list(a) != list(b):
            return bool(a == b == {})
        a, b = a.values(), b.values()
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(
        similar(x, y, tensors=tensors, depth=depth - 1) for x, y in pairs
    )


class Guard:
    """`value` is what `read` gave when the guard was made, or last refreshed."""

    def __init__(self, owner: Any, key: Any, label: str) -> None:
        self.owner, self.key, self.label = owner, key, label
        self.value = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def holds(self) -> bool:
        return same(self.read(), self.value)

    def allows_replay(self) -> bool:
        return self.holds()

    def changed_name(self) -> str:
        return self.label


class _InDict(Guard):
    """If the dict is a class's, Python must be told of each write, so `of_class` is that class."""

    def __init__(self, owner: Any, key: Any, label: str, of_class: type | None = None) -> None:
        super().__init__(owner, key, label)
        self._class = of_class

    def _store(self, key: Any, value: Any) -> None:
        if value is not ABSENT and self._class:
            type.__setattr__(self._class, key, value)
        elif value is not ABSENT:
            self.owner[key] = value
        elif key in self.owner and self._class:
            type.__delattr__(self._class, key)
        else:
            self.owner.pop(key, None)


class Entry(_InDict):
    """One entry of a dict, such as a global or an attribute of an instance."""

    def read(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def write(self, value: Any) -> None:
        self._store(self.key, value)


class Attribute(Guard):
    """An attribute that lies in no dict: a slot, a closure's cell, or a function's code."""

    def read(self) -> Any:
        try:
            return object.__getattribute__(self.owner, self.key)
        except (AttributeError, ValueError):
            return ABSENT

    def write(self, value: Any) -> None:
        if value is ABSENT:
            object.__delattr__(self.owner, self.key)
        else:
            object.__setattr__(self.owner, self.key, value)


class Keys(_InDict):
    """The keys of a dict, in order."""

    def read(self) -> Any:
        return tuple(dict.keys(self.owner))

    def write(self, value: Any) -> None:
        for key in self.owner.keys() - value:
            self._store(key, ABSENT)


class Names(Keys):
    """The names of an object's attributes. Before a replay only their number is checked."""

    is_used: Callable[[str], bool]

    def allows_replay(self) -> bool:
        """Others, such as torch.compile, leave marks that the function never looks for."""
        return not any(map(self.is_used, self.owner.keys() ^ self.value))

    def changed_name(self) -> str:
        return str(min(self.owner.keys() ^ self.value, default=self.label))


class Items(Guard):
    """The items of a list."""

    def read(self) -> Any:
        return tuple(list.__iter__(self.owner))

    def write(self, value: Any) -> None:
        self.owner[:] = value


class Members(Guard):
    """The members of a set."""

    def read(self) -> Any:
        return frozenset(self.owner)

    def write(self, value: Any) -> None:
        self.owner.clear()
        self.owner.update(value)


class Class(Guard):
    def read(self) -> Any:
        return type(self.owner)

    def write(self, value: Any) -> None:
        object.__setattr__(self.owner, "__class__", value)


class Computed(Guard):
    """Any other state. Its `owner` reads it, and its `key` puts it back, if that can be done."""

    def read(self) -> Any:
        return self.owner()

    def write(self, value: Any) -> None:
        if self.key:
            self.key(value)


_COLLECTIONS = (Keys, Items, Members)


class Guards:
    """`check` is quick, and goes by identity. `hold` also accepts changes that cannot matter."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards
        self._refresh()

    def hold(self) -> bool:
        if self.check():
            return True
        holding = all(guard.allows_replay() for guard in self._guards)
        if holding:
            self._refresh()
        return holding

    def speed_up(self) -> None:
        """Check in C++ from now on, if a driver has built that meanwhile."""
        if self._native is not native_guard_check():
            self._make_check()

    def _refresh(self) -> None:
        for guard in self._guards:
            guard.value = guard.read()
        self._make_check()

    def _make_check(self) -> None:
        tables: dict[str, list[Any]] = {
            name: [] for name in ("entries", "attributes", "sequences", "sizes", "classes")
        }
        computed = []
        for guard in self._guards:
            owner, value = guard.owner, guard.value
            if isinstance(guard, Entry):
                tables["entries"].append((owner, guard.key, value))
            elif isinstance(guard, Attribute) and value is not ABSENT:
                tables["attributes"].append((owner, guard.key, value))
            elif isinstance(guard, Class):
                tables["classes"].append((owner, None, value))
            elif isinstance(guard, Names) or (isinstance(guard, _COLLECTIONS) and not value):
                tables["sizes"].append((owner, None, len(value)))
            elif isinstance(guard, Keys | Items):
                tables["sequences"].append((owner, None, value))
            else:
                computed.append(guard.holds)
        self._native = native_guard_check()
        self.check = (self._native or _check_in_python)(ABSENT, *tables.values(), computed)


def _check_in_python(absent: Any, *tables: list[Any]) -> Callable[[], bool]:
    *rows, computed = tables
    entries, attributes, sequences, sizes, classes = (
        [list(column) for column in zip(*table, strict=True)] or [[], [], []] for table in rows
    )
    expected = [item for items in sequences[2] for item in items]
    sized, lengths = sizes[0] + sequences[0], sizes[2] + list(map(len, sequences[2]))

    def check() -> bool:
        try:
            return (
                all(map(is_, map(dict.get, *entries[:2], repeat(absent)), entries[2]))
                and all(map(is_, map(object.__getattribute__, *attributes[:2]), attributes[2]))
                and list(map(len, sized)) == lengths
                and all(map(is_, chain.from_iterable(sequences[0]), expected))
                and list(map(type, classes[0])) == classes[2]
                and all(holds() for holds in computed)
            )
        except (AttributeError, ValueError):  # An attribute has been deleted.
            return False

    return check
