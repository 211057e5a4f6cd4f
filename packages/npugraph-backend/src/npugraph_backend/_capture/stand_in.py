"""A module that is the original in all but its call."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def stand_in(module: nn.Module, call: Callable[..., Any]) -> Any:
    """It shares the module's attributes and is of its class, so `generate()` calls it too."""
    kind: Any = type(module)
    made: Any = object.__new__(_subclass_of(kind))
    forward = functools.wraps(module.forward)(lambda *args, **kwargs: call(*args, **kwargs))
    slots = {"__call__": call, "forward": forward, "_original": module, "__dict__": vars(module)}
    for name, value in slots.items():
        object.__setattr__(made, name, value)
    return made


@functools.lru_cache(maxsize=64)
def _subclass_of(kind: type) -> type:
    members = {
        "__slots__": ("__call__", "forward", "_original"),
        "__module__": kind.__module__,
        "__doc__": kind.__doc__,
        # Recordings cannot be copied or stored, so a copy is one of the original.
        "__reduce_ex__": lambda self, protocol: (copy.copy, (self._original,)),
        "__deepcopy__": lambda self, memo: copy.deepcopy(self._original, memo),
    }
    return type(kind)(kind.__name__, (kind,), members)  # type: ignore[no-any-return]
