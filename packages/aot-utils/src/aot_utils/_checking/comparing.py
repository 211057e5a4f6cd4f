"""Compare what a case saw with the backend to what it saw in eager."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# Each is wide enough for another order of operations, and too tight for the next smaller type.
_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 3e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 3e-2,
    torch.complex128: 1e-10,
    torch.complex64: 3e-5,
}


class Mismatch(NamedTuple):
    what: str
    expected: str
    actual: str


def mismatches(name: str, expected: Any, actual: Any) -> Iterator[Mismatch]:
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        yield from _of_tensors(name, expected, actual)
    elif type(expected) is not type(actual):
        yield Mismatch(f"the type of {name}", _brief(expected), _brief(actual))
    elif isinstance(expected, list | tuple) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from mismatches(f"{name}[{index}]", *pair)
    elif isinstance(expected, list | tuple):
        yield Mismatch(f"the length of {name}", _brief(expected), _brief(actual))
    elif expected != actual:
        yield Mismatch(name, _brief(expected), _brief(actual))


def _of_tensors(name: str, expected: torch.Tensor, actual: torch.Tensor) -> Iterator[Mismatch]:
    for field in ("dtype", "shape", "device", "requires_grad"):
        one, other = getattr(expected, field), getattr(actual, field)
        if one != other:
            yield Mismatch(f"the {field} of {name}", str(one), str(other))
            return
    expected, actual = expected.detach().cpu(), actual.detach().cpu()
    if tolerance := _TOLERANCES.get(expected.dtype):
        wide = torch.complex128 if expected.is_complex() else torch.float64
        differs = ~actual.to(wide).isclose(expected.to(wide), tolerance, tolerance, equal_nan=True)
    else:
        differs = actual != expected
    if differs.any():
        at = tuple(differs.nonzero()[0].tolist())
        what = f"{int(differs.sum())} of {differs.numel()} values of {name}"
        place = f" at {list(at)}" if at else ""
        yield Mismatch(what, f"{expected[at].item()}{place}", f"{actual[at].item()}{place}")


def _brief(value: Any) -> str:
    return " ".join(repr(value).split())[:200]
