"""Dynamo's guards for one frame, as expressions that can be checked sooner, and saved.

Each kind of guard that is known here becomes the same test or a stricter one. With any other kind
the frame keeps Dynamo's own check.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo.guards import match_on_id_for_tensor
from torch._guards import DuplicateInputs

from .._guards import facts
from .._guards.check import Guard
from .._guards.describe import PLAIN, NotPortableError

Read = Callable[[str], Any]

_BY_IDENTITY = {"ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "FUNCTION_MATCH"}
_BY_EQUALITY = {"CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"}
_BY_LENGTH = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_IN_STATE_GUARDS = {
    *("GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE"),
    *("DEFAULT_DEVICE", "TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS"),
    "FX_ANNOTATION",
}


def expression(name: str) -> str:
    """Dynamo's names for values are expressions. Some copy a class's dict to look in it."""
    return name if "dict." in name else re.sub(r"\bdict(?=\(type\()", "", name)


def state_guards(graph: Any) -> list[Guard]:
    """For torch's global state."""
    if graph.torch_function_mode_stack:
        raise NotPortableError("it was compiled under a default device or another function mode")
    if facts.namespace()["traces_saved_tensor_hooks"]():
        raise NotPortableError("hooks on saved tensors are compiled into it")
    if getattr(graph, "fx_annotation", None):
        raise NotPortableError("it was compiled under torch.fx.traceback.annotate")
    return [
        *([Guard("is_annotating()", False)] if hasattr(graph, "fx_annotation") else []),
        Guard(f"changed_state({graph.global_state_guard.__getstate__()!r})", ""),
        Guard("function_modes()", 0),
        Guard("traces_saved_tensor_hooks()", False),
    ]


def translate(graph: Any, read: Read) -> list[Guard]:
    """The guards on objects, then those on tensors, then those on sizes."""
    guards: list[Guard] = []
    tensors: dict[str, tuple[facts.Pattern, facts.Pattern]] = {}
    sizes: list[str] = []
    # An object's type is checked before anything is read from it. Arguments differ most often.
    for guard in sorted(graph.guards, key=_order):
        kind, name = guard.create_fn_name(), expression(guard.name)
        if kind == "SHAPE_ENV":
            sizes += map(expression, guard.code_list or ())
        elif kind == "TENSOR_MATCH" and not match_on_id_for_tensor(guard):
            layout = graph.input_source_to_sizes_strides[guard.originating_source]
            tensors[name] = _pattern(layout["size"]), _pattern(layout["stride"])
            if read(name).layout != torch.strided or read(name).is_nested:
                raise NotPortableError("it takes a sparse or nested tensor")
            if type(read(name)) not in (torch.Tensor, torch.nn.Parameter):
                guards.append(Guard(f"type({name})", type(read(name)), by_identity=True))
        elif kind not in _IN_STATE_GUARDS:
            guards += _object_guards(guard, graph, read)
    for guard in graph.aotautograd_guards:
        if not isinstance(guard, DuplicateInputs):
            raise NotPortableError("it writes to tensors that overlap")
        first, second = guard.input_source_a.name, guard.input_source_b.name
        guards.append(Guard(expression(f"{first} is {second}"), True))

    # The stride of a dimension of size 1 addresses nothing, unless the user's code asks for it.
    reads_strides = any("stride" in code.co_names for code in graph.tracing_context.traced_code)
    for name, (size, stride) in tensors.items():
        free = [] if reads_strides else [at for at, n in enumerate(size) if n == 1]
        stride = tuple(None if at in free else n for at, n in enumerate(stride))
        unneeded = tuple(f"{name}.stride()[{at}] == " for at in free)
        sizes = [text for text in sizes if not text.startswith(unneeded)]
        guards.append(
            Guard(f"tensor({name}, {size}, {stride})", facts.tensor(read(name), size, stride))
        )
    if tensors:
        guards.append(Guard(f"distinct({', '.join(tensors)})", True))
    return guards + [Guard(f"bool({text})", True) for text in sizes]


def _order(guard: Any) -> tuple[Any, ...]:
    is_argument = guard.name.startswith(("L['args']", "L['kwargs']"))
    return not is_argument, guard.name, guard.create_fn_name() != "TYPE_MATCH"


def _pattern(numbers: Any) -> facts.Pattern:
    from torch._dynamo.guards import convert_to_concrete_values

    return tuple(convert_to_concrete_values(numbers) or ())


def _object_guards(guard: Any, graph: Any, read: Read) -> Iterator[Guard]:
    kind, name = guard.create_fn_name(), expression(guard.name)
    given = getattr(guard.create_fn, "keywords", {})

    def as_now(text: str, *, by_identity: bool = False) -> Guard:
        return Guard(text, read(text), by_identity)

    if kind == "HASATTR" and "attr" not in given:  # Before torch 2.13 it is part of the name.
        source = guard.originating_source
        name, given = expression(source.base.name), {"attr": source.member}
    value = read(name) if name else None
    if isinstance(value, dict) and hasattr(value, "__missing__"):
        raise NotPortableError(f"it reads a {type(value).__name__}, which a look could change")
    if kind == "CLOSURE_MATCH" and type(value) is FunctionType:
        yield as_now(f"{name}.__code__", by_identity=True)
    elif kind in {*_BY_IDENTITY, "CLOSURE_MATCH", "TENSOR_MATCH"} or type(value) is CodeType:
        yield Guard(name, value, by_identity=True)
    elif kind in _BY_EQUALITY:
        if type(value) in (float, complex) and value != value:
            yield as_now(f"repr({name})")
        else:
            yield Guard(name, copy.deepcopy(value) if type(value) in (list, set) else value)
    elif kind == "TYPE_MATCH":
        yield as_now(f"type({name})", by_identity=True)
    elif kind in _BY_LENGTH:
        if not isinstance(value, dict):
            yield as_now(f"type({name})", by_identity=True)
        yield as_now(f"len({name})")
    elif kind == "DICT_KEYS_MATCH":
        is_ordered = guard.name in {source.name for source in graph.guard_on_key_order}
        yield from key_guards(f"dict.keys({name})", read, ordered=is_ordered)
    elif kind == "MAPPING_KEYS_CHECK":
        yield from key_guards(name, read, ordered=True)
    elif kind.startswith(("DICT_", "SET_")) and kind.endswith("_CONTAINS"):
        if not _is_plain(given["key"]):
            raise NotPortableError("it looks for an object in a dict or set")
        base = "dict" if isinstance(value, dict) else "set" if isinstance(value, set) else None
        is_exact = base is None or type(value) in (dict, set)
        key = repr(given["key"])
        yield as_now(f"{key} in {name}" if is_exact else f"{base}.__contains__({name}, {key})")
    elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
        yield Guard(f"{given['attr']!r} in {name}.__dict__", False)
    elif kind == "HASATTR":
        yield as_now(f"hasattr({name}, {given['attr']!r})")
    elif kind == "DUPLICATE_INPUT":
        yield Guard(f"{name} is {expression(given['source_b'].name)}", True)
    elif kind in ("NOT_NONE_MATCH", "WEAKREF_ALIVE"):
        yield Guard(f"{name} is None", False)
    else:
        raise NotPortableError(f"it has a guard of the kind {kind}")


def key_guards(keys: str, read: Read, *, ordered: bool) -> Iterator[Guard]:
    found = list(read(keys))
    if all(map(_is_plain, found)):
        yield Guard(f"list({keys})", found) if ordered else Guard(f"set({keys})", set(found))
        return
    yield Guard(f"len({keys})", len(found))
    for at, key in enumerate(found):
        yield Guard(f"list({keys})[{at}]", key, by_identity=not _is_plain(key))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in PLAIN
