"""Finds the masked elements of a result, whose size would hide any error of the others."""

from __future__ import annotations

from typing import Any

# Elements of this size, and this many times larger than all others, are taken for a mask.
# The smallest usual one is 10,000, which may be added to a score or rounded down.
_SMALLEST, _GAP = 5e3, 10


def mask_in(sizes: Any) -> Any:
    """For a tensor of finite magnitudes, a boolean one that is true where they are a mask."""
    huge = sizes >= _SMALLEST
    stands_out = huge.any() and sizes[huge].min() > _GAP * sizes.where(~huge, 0).max()
    return huge & stands_out
