"""The Python state that a captured function was traced with, and whether it still holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch import Tensor, nn

from .._torch.basics import module_tables

_GUARDED = (Tensor, nn.Module, bool, int, float, str, type(None))
_ABSENT = object()

Entry = tuple[Any, str, Any]  # A dict or a closure's cell, the name, and the object found there.


def _read(owner: Any, name: str) -> Any:
    if isinstance(owner, CellType):
        try:
            return owner.cell_contents
        except ValueError:
            return _ABSENT
    return owner.get(name, _ABSENT)


def unchanged(entries: list[Entry], sizes: list[tuple[dict[Any, Any], int]]) -> bool:
    return all(_read(owner, name) is value for owner, name, value in entries) and all(
        len(table) == size for table, size in sizes
    )


class Guards:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.entries: list[Entry] = []
        self.sizes: list[tuple[dict[Any, Any], int]] = []
        self._before: dict[nn.Module, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module):
            self.add_module(owner)
        elif inspect.isfunction(function := getattr(function, "__func__", function)):
            code = function.__code__
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._add(cell, name)
            for name in code.co_names:
                self._add(function.__globals__, name)
            for name in getattr(owner, "__dict__", ()):
                self._add(vars(owner), name)

    def add_module(self, module: nn.Module) -> None:
        if module in self._before:
            return
        members, hooks = module_tables(module)
        self._before[module] = [(table, dict(table)) for table in (vars(module), *members)]
        self.sizes += [(table, len(table)) for table in (members[-1], *hooks)]
        for name, value in vars(module).items():
            if isinstance(value, Tensor) or not name.startswith("_"):
                self._add(vars(module), name)
        for table in members:
            for name in table:
                self._add(table, name)

    def _add(self, owner: Any, name: str) -> None:
        value = _read(owner, name)
        if isinstance(value, _GUARDED):
            self.entries.append((owner, name, value))
        if isinstance(value, nn.Module):
            self.add_module(value)

    def tensors(self) -> list[Tensor]:
        return [value for _, _, value in self.entries if isinstance(value, Tensor)]

    def undo_assignments(self) -> Iterator[tuple[str, Any]]:
        """Put back what tracing has assigned, and yield each name with its old value."""
        for owner, name, old in self.entries:
            new = _read(owner, name)
            if new is not old:
                if isinstance(owner, CellType):
                    owner.cell_contents = old
                else:
                    owner[name] = old
                if isinstance(old, Tensor) or isinstance(new, Tensor) or new != old:
                    yield name, old
        for tables in self._before.values():
            for table, before in tables:
                for name, new in list(table.items()):
                    if isinstance(new, Tensor) and new is not before.get(name):
                        if name in before:
                            table[name] = before[name]
                        else:
                            del table[name]
                        yield name, None
