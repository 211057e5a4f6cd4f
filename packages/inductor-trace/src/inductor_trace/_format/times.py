"""The stored forms of compile spans and of kernel times."""

from __future__ import annotations

from msgspec import Struct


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


class Times(Struct, frozen=True):
    """What `--profile` measured for one graph."""

    runs: int
    calls: tuple[CallTime, ...]
