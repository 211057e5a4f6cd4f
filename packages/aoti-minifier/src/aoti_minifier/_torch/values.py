"""Descriptions of tensors, and the folder in which their elements are kept."""

from __future__ import annotations

import math
import uuid
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from .._case.graph import Scalar, Tensor, Value
from .._common.files import replacing

# Tensors up to this size are written out in the source.
LITERAL_ELEMENTS = 32
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


class Store:
    def __init__(self, folder: Path, *, deferred: bool = False, backward: bool = False) -> None:
        """A `deferred` store gives each tensor a file name, but writes no file by itself."""
        self.folder, self.deferred, self.backward = folder, deferred, backward

    def put(self, name: str, real: torch.Tensor, described: Value | None) -> Tensor:
        """What is known of a tensor, completed from its elements, which are saved."""
        value = describe(real)
        assert isinstance(value, Tensor)
        if isinstance(described, Tensor):
            value = replace(value, symbols=described.symbols, role=described.role)
            value = replace(value, traced=described.traced)
        if self.backward and real.requires_grad:
            role = "parameter" if value.role == "parameter" else "input"
            value = replace(value, requires_grad=True, role=role)
        real = real.detach()
        dense = real.layout == torch.strided and not real.is_quantized
        if dense and real.numel() and not (real.is_floating_point() or real.is_complex()):
            whole = real.long()
            value = replace(value, bounds=(int(whole.min()), int(whole.max())))
        if dense and 0 < real.numel() <= LITERAL_ELEMENTS:
            return replace(value, literal=_elements(real.cpu()))
        value = replace(value, file=f"{name[:60]}-{uuid.uuid4().hex[:6]}.pt")
        if not self.deferred:
            self.save(value.file, real)
        return value

    def save(self, file: str, real: torch.Tensor) -> None:
        real = real.detach().cpu()
        if real.layout == torch.strided:
            compact = real.untyped_storage().nbytes() == real.nbytes and real.is_contiguous()
            real = real if compact else real.clone(memory_format=torch.contiguous_format)
        with replacing(self.folder / file) as temporary, temporary.open("wb") as stream:
            torch.save(real, stream)


def describe(example: Any) -> Value | None:
    """What a real, fake or symbolic value is like, without its elements."""
    if isinstance(example, _SYMBOLIC):
        return Scalar(literal(hint(example)), str(example))
    if isinstance(example, bool | int | float):
        return Scalar(literal(example))
    if not isinstance(example, torch.Tensor):
        return None
    symbols = tuple(str(n) if _varies(n) else "" for n in example.shape)
    tensor = Tensor(
        dtype=str(example.dtype).removeprefix("torch."),
        shape=tuple(map(hint, example.shape)),
        device=str(example.device),
        symbols=symbols if any(symbols) else (),
        bounds=(0, int(example.dtype == torch.bool)),
    )
    if example.layout != torch.strided:
        return tensor
    stride = tuple(map(hint, example.stride()))
    plain = all(
        size == 1 or step == math.prod(tensor.shape[dim + 1 :])
        for dim, (size, step) in enumerate(zip(tensor.shape, stride, strict=True))
    )
    # Only the alignment of an offset matters.
    offset = hint(example.storage_offset()) % 64
    return replace(tensor, stride=None if plain else stride, offset=offset)


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def hint(value: Any) -> Any:
    if not isinstance(value, _SYMBOLIC):
        return value
    # A size that depends on data has no example until the graph has run.
    return 2 if value.node.hint is None else value.node.pytype(value.node.hint)


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return repr(value)


def _elements(tensor: torch.Tensor) -> str:
    if tensor.dim():
        return f"[{', '.join(map(_elements, tensor))}]"
    number = tensor.item()
    if isinstance(number, float) and math.isfinite(number) and tensor.dtype != torch.float64:
        # Nine digits are enough to name any float32.
        return repr(float(f"{number:.9g}"))
    return literal(number)
