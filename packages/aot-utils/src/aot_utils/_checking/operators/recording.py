"""Writes a call of an OpInfo, which may be any wrapper, as the calls of torch that it makes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from ..._torch.basics import Operator, OperatorPacket

_BY_REPR = (bool, int, str, type(None), torch.dtype, torch.memory_format, torch.layout, range)


class NotPrintableError(Exception):
    """A sample has something that a script cannot spell, such as a function or a sparse tensor."""


@dataclass(frozen=True)
class Call:
    """`body` are the lines of a function of `x0`, `x1` and so on."""

    body: tuple[str, ...]
    inputs: tuple[torch.Tensor, ...]


def record(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    with _Recorder() as recorder:
        result = function(*args, **kwargs)
    lines = recorder.lines
    if recorder.last and recorder.last[1] is result:
        text = recorder.last[0]
        lines = [*(lines[:-1] if lines and lines[-1].endswith(text) else lines), f"return {text}"]
    else:
        lines.append(f"return {literal(result, recorder.name_of)}")
    return Call(tuple(lines), tuple(recorder.inputs))


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.inputs: list[torch.Tensor] = []
        self.last: tuple[str, Any] | None = None
        # The tensors are kept, so that no other gets their address.
        self._names: dict[int, tuple[str, torch.Tensor]] = {}

    def name_of(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            if tensor.layout != torch.strided:
                raise NotPrintableError("Dynamo does not take sparse tensors")
            self._names[id(tensor)] = f"x{len(self.inputs)}", tensor
            self.inputs.append(_copied(tensor))
        return self._names[id(tensor)][0]

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [literal(value, self.name_of) for value in args]
        given += [f"{key}={literal(value, self.name_of)}" for key, value in (kwargs or {}).items()]
        result = func(*args, **(kwargs or {}))
        text, name = _call_text(func, given), f"y{len(self.lines)}"
        if self._name_results(result, name) or ".__setitem__(" in text:
            self.lines.append(f"{name} = {text}")
        self.last = text, result
        return result

    def _name_results(self, value: Any, name: str) -> bool:
        if isinstance(value, torch.Tensor):
            self._names[id(value)] = name, value
            return True
        parts = value if isinstance(value, tuple | list) else ()
        return sum(self._name_results(part, f"{name}[{n}]") for n, part in enumerate(parts)) > 0


def _call_text(func: Any, arguments: list[str]) -> str:
    own, module = func.__name__, getattr(func, "__module__", None)
    if isinstance(func, Operator | OperatorPacket):
        name = f"torch.ops.{func}"
    elif getattr(torch, own, None) is func:
        name = f"torch.{own}"
    elif getattr(torch.Tensor, own, None) is func:
        name = f"torch.Tensor.{own}"
    else:
        name = resolve_name(func) or f"{module}.{own}"
    if name.startswith("torch.Tensor."):
        name = arguments.pop(0) + name.removeprefix("torch.Tensor")
    if name.endswith(".__get__"):
        return name.removesuffix(".__get__")
    return f"{name}({', '.join(arguments)})"


def literal(value: Any, name_of: Callable[[torch.Tensor], str] | None = None) -> str:
    if isinstance(value, torch.Tensor) and name_of:
        return name_of(value)
    if isinstance(value, _BY_REPR) or value is ...:
        return repr(value)
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, slice):
        return "slice" + literal((value.start, value.stop, value.step), name_of)
    if isinstance(value, tuple | list):
        inside = ", ".join(literal(part, name_of) for part in value)
        return f"[{inside}]" if isinstance(value, list) else f"({inside}{',' * (len(value) == 1)})"
    raise NotPrintableError(f"a script cannot spell its {type(value).__name__}")


def tensor_text(tensor: torch.Tensor) -> str:
    """The same values and strides, and around a view the same memory, which `as_strided` reads."""
    tensor = tensor.detach()
    whole = _memory(tensor)
    is_plain = tensor.is_contiguous() and whole.numel() == tensor.numel()
    values = whole.tolist()
    if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        values = [float(f"{value:.9g}") for value in values]
    device = "" if tensor.is_cpu else f", device={str(tensor.device)!r}"
    text = f"torch.tensor({literal(values)}, dtype={tensor.dtype}{device})"
    if is_plain:
        return text if tensor.dim() == 1 else f"{text}.reshape({list(tensor.shape)}).clone()"
    return f"{text}.as_strided({list(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()})"


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    x = tensor.detach().resolve_conj().resolve_neg()
    copy = _memory(x).clone().as_strided(x.shape, x.stride(), x.storage_offset())
    return copy.requires_grad_(tensor.requires_grad)
