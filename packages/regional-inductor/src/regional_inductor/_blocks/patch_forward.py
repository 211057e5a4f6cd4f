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
        holder, name = self._place()
        self.previous: Callable[..., Any] | None = holder.get(name)
        # Under a wrapper, the method is stored bound. It is called as if it were not.
        if self.previous == MethodType(type(module).forward, module):
            self.previous = None
        self.active = False

    def _place(self) -> tuple[dict[str, Any], str]:
        """Where the module's own forward is kept: under the wrappers that cache or offload it."""
        own = vars(self.module)
        if links := getattr(own.get("_diffusers_hook"), "_fn_refs", None):
            name = "original_forward" if links[0].original_forward else "forward"
            if not _is_accelerates(vars(links[0])[name]):
                return vars(links[0]), name
        return own, "_old_forward" if "_old_forward" in own else "forward"

    def install(self) -> None:
        holder, name = self._place()
        holder[name] = self
        self.active = True
        _installed.add(self)

    def remove(self) -> None:
        """Under an unknown library's wrapper this object has to stay, and only passes calls on."""
        self.active = False
        _installed.discard(self)
        own = vars(self.module)
        for holder, name in (self._place(), (own, "forward")):
            if holder.get(name) is self:
                holder[name] = self.__wrapped__
                if holder is own and name == "forward" and self.previous is None:
                    del own[name]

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

    def _place(self) -> tuple[dict[str, Any], str]:
        return vars(self.module), "forward"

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


def _is_accelerates(forward: Any) -> bool:
    """Whether `forward` is accelerate's wrapper, which calls the module's `_old_forward`."""
    return getattr(getattr(forward, "func", None), "__module__", "") == "accelerate.hooks"


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
