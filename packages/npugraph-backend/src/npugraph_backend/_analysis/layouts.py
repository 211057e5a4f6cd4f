"""Sizes and strides: what a recording fixes about its inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.basics import is_plain

_CONSTANTS = (int, str, type(None), torch.dtype, torch.device)


def layout_of(value: Any) -> Hashable:
    """Equal for two values only if one recording can serve both."""
    if isinstance(value, Tensor):
        if not is_plain(value):
            return type(value), value.layout
        return value.shape, value.stride(), value.dtype, value.device
    kind: type = type(value)
    # By text, 0.0 is not -0.0 and NaN is NaN.
    return kind, value if isinstance(value, _CONSTANTS) else repr(value)


def is_recordable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_plain(value)
    return isinstance(value, (*_CONSTANTS, float, complex))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements of storage from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def may_overlap_itself(tensor: Tensor) -> bool:
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += (size - 1) * step
    return False


def byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def view_of(
    base: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """A tensor in the storage of `base`, which starts `offset` bytes after it.

    The two share a version counter, so that autograd notices a write to either.
    """
    start, remainder = divmod(byte_offset(base) + offset, dtype.itemsize)
    if remainder:
        raise RuntimeError(f"cannot view a tensor as {dtype}: its storage offset is misaligned")
    if dtype != base.dtype:
        whole = base.as_strided((base.untyped_storage().nbytes() // base.itemsize,), (1,), 0)
        memory = whole.view(torch.uint8)
        base = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
    return base.as_strided(shape, strides, start)


def bytes_of(tensor: Tensor) -> Tensor:
    """The whole storage of `tensor`."""
    size = tensor.untyped_storage().nbytes()
    return view_of(tensor, -byte_offset(tensor), torch.uint8, (size,), (1,))
