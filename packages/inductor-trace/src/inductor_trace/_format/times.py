"""The stored forms of compile spans and of kernel times."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

_Rate = Annotated[float, Meta(gt=0)]


class Span(Struct, frozen=True, array_like=True):
    """A part of a compile that torch has timed, in seconds since 1970."""

    name: str
    phase: str
    start: float
    end: float


class CallTime(Struct, frozen=True, array_like=True):
    runs: int
    time_us: float | None
    bytes: int | None
    flops: int | None


class Peaks(Struct, frozen=True):
    """What a device reached in a float32 matrix product and in a copy."""

    gflops_per_s: _Rate
    gb_per_s: _Rate


class Times(Struct, frozen=True):
    """What `--profile` measured for one graph."""

    runs: int
    calls: tuple[CallTime, ...]
    spread: tuple[float, float] | None = None
    peaks: dict[str, Peaks] = {}
    """By type of device."""
