"""Says what a guarded value is, in words that another process finds the same for its own copy."""

from __future__ import annotations

import enum
import hashlib
import logging
import re
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch

C_CALLABLES = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
_BY_REPR = (
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(GetSetDescriptorType, MemberDescriptorType),
)
_MODULES_BY_REPR = {"numpy", "typing", "torch._ops"}
# Compiled code can depend on these only through their attributes, which have guards of their own.
_BY_TYPE = (torch.nn.Module, logging.Logger)
# Methods that Python calls by itself: a new one changes what traced code does.
_SPECIAL = re.compile(r"__(?!(init|new|del|setstate|getstate|init_subclass)__)\w+__")


class NotPortableError(Exception):
    """Compiled code cannot be given to another process. The message says why."""


def describe(value: Any) -> str:
    kind = type(value)
    if kind in PLAIN or kind in _BY_REPR:
        return repr(value)
    if kind in (tuple, list, torch.Size, set, frozenset):
        parts = list(map(describe, value))
        inside = ", ".join(sorted(parts) if kind in (set, frozenset) else parts)
        name = "" if kind is tuple else kind.__name__
        return f"[{inside}]" if kind is list else f"{name}({inside})"
    if kind is slice:
        return "slice" + describe((value.start, value.stop, value.step))
    if kind is CodeType:
        return f"the code of {value.co_qualname} ({_digest(_content(value))})"
    if kind is FunctionType:
        return f"a function with {describe(value.__code__)}"
    if issubclass(kind, type):
        return f"the class {value.__module__}.{value.__name__} ({_digest(_outline(value))})"
    if issubclass(kind, ModuleType):
        return f"the module {value.__name__}"
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value.name} = {describe(value.value)}"
    if kind in C_CALLABLES and not is_bound(value):
        owner = getattr(value, "__module__", None) or getattr(value, "__objclass__", "")
        return f"the builtin {value.__qualname__} of {owner}"
    if kind.__module__ in _MODULES_BY_REPR and not hasattr(value, "__len__"):
        return repr(value)
    if kind is re.Pattern:
        return "the pattern " + describe((value.pattern, value.flags))
    if issubclass(kind, torch.Tensor):
        return f"a {kind.__name__}"
    if kind is object or issubclass(kind, _BY_TYPE):
        return f"an object of {describe(kind)}"
    if kind.__module__ == "functools" and hasattr(value, "cache_info"):
        return f"a cache of {describe(value.__wrapped__)}"
    raise NotPortableError(f"it depends on one particular {kind.__qualname__}")


def is_bound(function: Any) -> bool:
    return not isinstance(getattr(function, "__self__", None), ModuleType | type | None)


def _content(code: CodeType) -> tuple[Any, ...]:
    """What the code does. Its file and line numbers may change."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return code.co_code, code.co_exceptiontable, describe(code.co_consts), names, counts


def _outline(kind: type) -> list[tuple[str, list[str]]]:
    """Its bases, and their special methods. The methods that were traced have guards."""
    return [
        (
            base.__name__,
            sorted(
                name
                for name, member in vars(base).items()
                if type(member) is FunctionType and _SPECIAL.fullmatch(name)
            ),
        )
        for base in kind.__mro__
    ]


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
