"""A plan's calls of torch, with each argument tagged by the C++ type that it must become."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._torch.basics import schema_of
from .plan import Plan
from .tape import Call, View

_LISTS = {
    "List[Tensor]": "tensors",
    "List[Optional[Tensor]]": "optional tensors",
    "List[int]": "ints",
    "List[float]": "floats",
    "List[bool]": "bools",
    "List[number]": "numbers",
}
# The values of c10::Layout and c10::MemoryFormat.
_ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_SCALARS = {"float": float, "int": int, "bool": bool}


class UnboxableError(Exception):
    pass


@dataclass
class BoxedCall:
    name: str
    overload: str
    arguments: list[tuple[str, Any]]
    results: list[View | None]


def _tag(formal: Any, value: Any) -> tuple[str, Any] | None:
    kind = str(formal.type)
    if kind.startswith("Optional["):
        kind = kind.removeprefix("Optional[")[:-1]
    if value is None:
        return "tensor" if str(formal.type) == "Tensor" else "none", None
    if isinstance(value, View):
        return "tensor", value
    if kind in _LISTS:
        items = list(value) if isinstance(value, list | tuple) else [value] * (formal.N or 1)
        if "Tensor" in kind and not all(item is None or isinstance(item, View) for item in items):
            return None
        return _LISTS[kind], [*map(float, items)] if kind == "List[float]" else items
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return None
    if isinstance(value, int | float | complex):
        if kind == "Tensor":
            return "wrapped number", value
        return "number", _SCALARS[kind](value) if kind in _SCALARS else value
    if isinstance(value, torch.layout | torch.memory_format):
        return ("number", _ENUMS[value]) if value in _ENUMS else None
    tags = {str: "string", torch.dtype: "dtype", torch.device: "cpu"}
    return (tags[type(value)], value) if type(value) in tags else None


def _box(call: Call) -> BoxedCall:
    schema, arguments = schema_of(call.op), []
    for formal in schema.arguments:
        tagged = _tag(formal, call.named[formal.name])
        if tagged is None:
            raise UnboxableError(f"it cannot pass {formal.name!r} to {call.op}")
        arguments.append(tagged)
    # A lone None is no result on the stack.
    results = call.results if any(call.results) else []
    return BoxedCall(schema.name, schema.overload_name, arguments, results)


def boxed(plan: Plan) -> Plan:
    steps = [
        replace(step, call=_box(step.call)) if isinstance(step.call, Call) else step  # type: ignore[arg-type]
        for step in plan.steps
    ]
    return replace(plan, steps=steps)
