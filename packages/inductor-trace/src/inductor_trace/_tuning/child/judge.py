"""Whether a candidate's results are eager's, but for rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from ..._common.masks import mask_in
from .runner import FED, GRADIENT, Results

# By the bits of the coarsest type that the model computes in.
_TOLERANCE = {16: 3e-2, 32: 1e-4, 64: 1e-9}
_TIMES_NOISE = 10
# Where rounding alone moves an output by more than this, a comparison says nothing.
_MOST_NOISE = 0.05
# A gradient jumps when rounding switches a ReLU or a maximum, and one rounding may switch none. So
# up to this error it is also held against several roundings, which switch more.
_LARGEST_JUMP = 0.2
_MORE_ROUNDINGS = (4, 16, 64)


class UnsureError(Exception):
    """The results cannot be judged."""


def difference(
    expected: Results, actual: Results, bits: int, jittered: Callable[[int], Results], dtypes: bool
) -> str | None:
    """The first result that differs, in words.

    `jittered` gives eager's results with weights that are off by so many roundings. Deep models
    amplify that, and a candidate may differ by some times as much.
    """
    noise = functools.cache(jittered)

    def moved_by(roundings: int, name: str) -> float:
        want, other = expected[name], noise(roundings).get(name)
        return _error(want, other) if other is not None and other.shape == want.shape else 0

    for name in _comparable(expected, actual):
        want, is_gradient = expected[name], name.startswith(GRADIENT)
        # Compiled graphs give zeros where eager gives no gradient.
        got = actual.get(name, torch.zeros_like(want) if is_gradient else None)
        if got is None:
            return f"{name} is missing"
        if got.shape != want.shape or (dtypes and got.dtype != want.dtype):
            return f"{name} is {_described(got)}, and in eager {_described(want)}"
        error = _error(want, got)
        if error <= (_TOLERANCE[bits] if want.is_floating_point() or want.is_complex() else 0):
            continue
        more = _MORE_ROUNDINGS if is_gradient and bits > 16 and error <= _LARGEST_JUMP else ()
        if not any(error <= _TIMES_NOISE * moved_by(n, name) for n in (1, *more)):
            return f"{name} differs from eager by {error:.2g} of its size"
        if not is_gradient and (moved := moved_by(1, name)) > _MOST_NOISE:
            raise UnsureError(f"rounding alone changes {name} by {moved:.2g} of its size")
    extra = (name for name, value in actual.items() if name not in expected and value.any())
    is_generated = any(name.startswith(FED) for name in expected)
    return None if is_generated else next((f"eager does not have {name}" for name in extra), None)


def _comparable(expected: Results, actual: Results) -> Iterator[str]:
    """After logits that match have led to another token, there is nothing more to compare."""
    for name, want in expected.items():
        is_later_step = name.startswith(FED) and name != f"{FED} 0"
        got = actual.get(name)
        if is_later_step and got is not None and got.shape == want.shape and not got.equal(want):
            return
        yield name


def _error(want: torch.Tensor, got: torch.Tensor) -> float:
    """A mask is measured apart, since its size would hide any error of the other elements."""
    want, got = (tensor.to_dense() if tensor.is_sparse else tensor for tensor in (want, got))
    wide = torch.complex128 if want.is_complex() else torch.float64
    want, got = want.to("cpu", wide), got.to("cpu", wide)
    sizes = want.abs().where(want.isfinite(), 0)
    if (mask := mask_in(sizes)).any():
        return max(_relative(want[part], got[part], sizes[part]) for part in (mask, ~mask))
    return _relative(want, got, sizes)


def _relative(want: torch.Tensor, got: torch.Tensor, sizes: torch.Tensor) -> float:
    """The larger of the relative errors in the 2-norm and in the largest element."""
    same = (want == got) | (want.isnan() & got.isnan())
    if same.all():
        return 0.0
    gaps = (want - got).abs().where(~same, 0)
    error = torch.maximum(gaps.norm() / sizes.norm(), gaps.max() / sizes.max())
    return float(error.nan_to_num(nan=torch.inf, posinf=torch.inf))


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
