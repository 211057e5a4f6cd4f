"""How numbers, long names and exit codes are written in every view."""

from __future__ import annotations

from .._common.text import signal_name


def duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{_digits(microseconds / size)} {unit}"
    return f"{_digits(microseconds)} us"


def ranged(microseconds: float, ends: tuple[float, float] | None) -> str:
    return duration(microseconds) + (f" ({' to '.join(map(duration, ends))})" if ends else "")


def size(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{_digits(count / factor)} {unit}"
    return f"{count:.0f} B"


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def clip(text: str, width: int) -> str:
    """Shorten in the middle, since the end of a kernel's name is what distinguishes it."""
    return text if len(text) <= width else f"{text[: width - 7]}…{text[-6:]}"


def abnormal_exit(exit_code: int | None) -> str | None:
    """How the program ended, or None if it succeeded."""
    if not exit_code:
        return None
    if exit_code > 0:
        return f"the program exited with code {exit_code}"
    return f"the program was killed by signal {-exit_code} ({signal_name(-exit_code)})"
