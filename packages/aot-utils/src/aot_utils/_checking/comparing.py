"""Compare what a case saw with the backend to what it saw in eager."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._torch import basics

# Each is wide enough for another order of operations, and too tight for the next smaller type.
_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 3e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 3e-2,
    torch.complex128: 1e-10,
    torch.complex64: 3e-5,
}
# Another order of a long sum rounds differently, but not much worse.
_ROUNDING_FACTOR = 4
Tolerance = tuple[float, float]


class Mismatch(NamedTuple):
    what: str
    expected: str
    actual: str
    of_values: bool = False


def mismatches(
    name: str, expected: Any, actual: Any, tolerance: Tolerance | None = None
) -> Iterator[Mismatch]:
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        yield from _of_tensors(name, expected, actual, tolerance)
    elif type(expected) is not type(actual):
        yield Mismatch(f"the type of {name}", _brief(expected), _brief(actual))
    elif isinstance(expected, list | tuple) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from mismatches(f"{name}[{index}]", *pair, tolerance=tolerance)
    elif isinstance(expected, list | tuple):
        yield Mismatch(f"the length of {name}", _brief(expected), _brief(actual))
    elif expected != actual:
        yield Mismatch(name, _brief(expected), _brief(actual))


def _of_tensors(
    name: str, expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance | None
) -> Iterator[Mismatch]:
    for field in ("dtype", "shape", "device", "layout", "requires_grad"):
        one, other = getattr(expected, field), getattr(actual, field)
        if one != other:
            yield Mismatch(f"the {field} of {name}", str(one), str(other))
            return
    limits = _limits(expected.dtype, tolerance)
    expected, actual = _widened(expected), _widened(actual)
    differs = ~actual.isclose(expected, *limits, equal_nan=True) if limits else actual != expected
    if differs.any():
        at = tuple(differs.nonzero()[0].tolist())
        what = f"{int(differs.sum())} of {differs.numel()} values of {name}"
        place = f" at {list(at)}" if at else ""
        values = (f"{x[at].item()}{place}" for x in (expected, actual))
        yield Mismatch(what, next(values), next(values), of_values=True)


def is_as_close(
    expected: torch.Tensor, actual: torch.Tensor, exact: object, tolerance: Tolerance
) -> bool:
    """Whether `actual` is about as near to the float64 result as eager's own rounding is."""
    limits = _limits(expected.dtype, tolerance)
    if not limits or not isinstance(exact, torch.Tensor) or exact.shape != expected.shape:
        return False
    expected, actual, exact = map(_widened, (expected, actual, exact))
    if exact.dtype != expected.dtype:
        return False
    rounding = (expected - exact).abs().nan_to_num(0, 0, 0).max().item()
    near = actual.isclose(exact, limits[0], limits[1] + _ROUNDING_FACTOR * rounding, True)
    return bool((near | actual.isclose(expected, *limits, equal_nan=True)).all())


def _limits(dtype: torch.dtype, given: Tolerance | None) -> Tolerance | None:
    """`given` is for the inputs' dtype. A result may have a rougher one."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return None
    if given is None:
        return (_TOLERANCES[dtype],) * 2 if dtype in _TOLERANCES else None
    rtol, atol = basics.default_tolerances(dtype)
    return max(rtol, given[0]), max(atol, given[1])


def _widened(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().cpu().to_dense()
    return x.to(torch.complex128) if x.is_complex() else x.double() if x.is_floating_point() else x


def _brief(value: Any) -> str:
    return " ".join(repr(value).split())[:200]
