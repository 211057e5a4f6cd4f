"""Shallow copies that take an object's place for the length of one call."""

from __future__ import annotations

from operator import is_
from typing import Any


class StandIn:
    """`copy` is `original` with some attributes replaced. `finish` hands back what was assigned."""

    __slots__ = ("_before", "copy", "original")

    def __init__(self, original: Any, replaced: dict[str, Any]) -> None:
        self.original = original
        self._before = original.__dict__ | replaced
        self.copy: Any = object.__new__(type(original))
        self.copy.__dict__.update(self._before)

    def finish(self) -> None:
        before, after = self._before, self.copy.__dict__
        if len(before) == len(after) and all(map(is_, before.values(), after.values())):
            return
        target = self.original.__dict__
        for name in before.keys() - after.keys():
            target.pop(name, None)
        for name, value in after.items():
            if name not in before or before[name] is not value:
                target[name] = value
