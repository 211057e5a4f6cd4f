"""Wrap functions of modules that may not be imported yet, and undo it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._common.import_watch import ImportWatch

Hook = Callable[..., Any]
"""Called in place of a function, with that function and then its arguments."""


class Patches:
    def __init__(self, missing: Callable[[str, str], None]) -> None:
        """`missing(part, reason)` is called for each function that is not there to wrap."""
        self._missing = missing
        self._imports = ImportWatch()
        self._undo: list[Callable[[], None]] = []
        self.active = True

    def wrap(self, target: str, hook: Hook, part: str) -> None:
        """Wrap `module:function` or `module:Class.method`, which `part` of the trace depends on."""
        module_name, _, path = target.partition(":")

        def apply(module: ModuleType) -> None:
            class_name, _, name = path.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            if not hasattr(owner, name):
                self._missing(part, f"this torch has no {module_name}.{path}")
            elif class_name:
                self.wrap_attribute(owner, name, hook)
            else:
                self._wrap_function(module, name, hook)

        self._imports.after(module_name, apply)

    def wrap_attribute(self, owner: Any, name: str, hook: Hook) -> None:
        """Wrap a method, for a class or for one object."""
        own = vars(owner).get(name)
        wrapper: Any = self._wrapper(getattr(owner, name), hook)
        if isinstance(inspect.getattr_static(owner, name), staticmethod):
            wrapper = staticmethod(wrapper)
        setattr(owner, name, wrapper)

        def undo() -> None:
            if vars(owner).get(name) is not wrapper:
                return
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.active = False
        self._imports.cancel()
        while self._undo:
            self._undo.pop()()

    def _wrap_function(self, module: ModuleType, name: str, hook: Hook) -> None:
        original = getattr(module, name)
        wrapper = self._wrapper(original, hook)
        _rebind(name, original, wrapper)
        self._undo.append(lambda: _rebind(name, wrapper, original))

    def _wrapper(self, original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Someone else may have wrapped this in turn, and then it cannot be taken out.
            return hook(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        return wrapper


WRAPPER_CODE = next(c for c in Patches._wrapper.__code__.co_consts if inspect.iscode(c))


def _rebind(name: str, old: object, new: object) -> None:
    """Replace a function in every module that has imported it by name."""
    for module in list(sys.modules.values()):
        # Exact type only: looking into a lazy module could import it.
        if type(module) is ModuleType and vars(module).get(name) is old:
            setattr(module, name, new)
