"""A replacement for one module's `forward`, which leaves the module otherwise itself.

It is an attribute of the instance, so the class, the children and the state dict do not change,
and the module's own hooks run around it as they always did.
"""

from __future__ import annotations

import copy
import inspect
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, Self

import torch
from torch import nn

from .._torch import context

# Other libraries wrap `forward` too, so the attribute alone does not tell what is installed.
_installed: weakref.WeakSet[Forward] = weakref.WeakSet()


class Forward:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = vars(module).get("forward")
        self.active = False

    def install(self) -> None:
        vars(self.module)["forward"] = self
        self.active = True
        _installed.add(self)

    def remove(self) -> None:
        """Under another library's wrapper this object has to stay, and only passes calls on."""
        self.active = False
        _installed.discard(self)
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self.previous is not None:
                vars(self.module)["forward"] = self.previous

    def unbound(self) -> tuple[Callable[..., Any], Any]:
        """The module's own forward, as a function and its first argument."""
        previous = self.previous
        if previous is None:
            return type(self.module).forward, self.module
        if isinstance(previous, MethodType):
            return previous.__func__, previous.__self__
        return _call, previous

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.previous(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.previous or MethodType(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        # Libraries read these of a forward, taking it for a method.
        if name in ("__name__", "__qualname__", "__code__", "__func__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model holds its own forward, and so loads without this package."""
        if self.previous is None:
            return getattr, (self.module, "forward")
        return operator.getitem, ((self.previous,), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone.module = copy.deepcopy(self.module, memo)
        clone.previous = copy.deepcopy(self.previous, memo)
        if clone.active:
            _installed.add(clone)
        return clone


class StepStart(Forward):
    """Tells CUDA graphs that a step starts with the model's call, not with each block's."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and not torch.compiler.is_dynamo_compiling():
            context.count_compiled_calls(1)
        return self.plain(*args, **kwargs)


def installed_in(model: nn.Module) -> list[tuple[str, Forward]]:
    """What is installed in the model, in the order of its modules, with their paths."""
    by_module: dict[int, list[Forward]] = {}
    for forward in list(_installed):
        by_module.setdefault(id(forward.module), []).append(forward)
    return [(path, f) for path, m in model.named_modules() for f in by_module.get(id(m), ())]


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
