"""The record of a call, from `calls.record`, and the first difference between two."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

FINE, COARSE = 1e-3, 6e-2  # the tolerances in full and in half precision
MASKED = 5e3  # from here on, a value may be a mask of 10,000 that was added or rounded


@dataclass(frozen=True)
class Record:
    """What a call did. Each dict has the `summary` of values, by the expression that gives them."""

    outputs: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] | None = field(default_factory=dict)  # None if they cannot be taken
    state: dict[str, Any] = field(default_factory=dict)  # all that it can reach, afterwards
    error: str = ""
    skipped: str = ""  # why it cannot be compared


def difference(eager: Record, traced: Record, coarse: bool = False) -> str:
    """The first value in which two records of a call differ, in words; else nothing."""
    if eager.skipped or traced.skipped or (eager.error and traced.error):
        return ""
    if eager.error or traced.error:
        return traced.error or f"it returns, where eager raises {eager.error}"
    gradients = {} if traced.gradients is None else eager.gradients or {}
    values = [*eager.outputs.values(), *gradients.values(), *eager.state.values()]
    coarse = coarse or any(
        "float16" in value["kind"] for value in values if isinstance(value, dict)
    )
    # Libraries keep private caches in eager mode alone.
    state = {
        path: value
        for path, value in eager.state.items()
        if path in traced.state or (isinstance(value, dict) and "._" not in path)
    }
    # A gradient that is zero but for rounding has no scale of its own.
    largest = max((value["scale"] for value in gradients.values()), default=0)
    for prefix, wanted, got, floor in (
        ("", eager.outputs, traced.outputs, 0),
        ("the gradient of ", gradients, traced.gradients or {}, largest),
        ("", state, traced.state, 0),
    ):
        for path, value in wanted.items():
            if path not in got:
                return f"{prefix}{path} is missing"
            if text := _differs(got[path], value, COARSE if coarse else FINE, floor):
                return f"{prefix}{path} {text}"
    return ""


def _differs(got: Any, wanted: Any, tolerance: float, floor: float = 0) -> str:
    if isinstance(got, dict) and isinstance(wanted, dict):
        if got["kind"] != wanted["kind"]:
            return f"is {got['kind']}, not {wanted['kind']}"
        tolerance *= "float" in got["kind"] or "complex" in got["kind"]
        scale = wanted["scale"] + floor / 10
        for ours, theirs in zip(got["values"], wanted["values"], strict=True):
            if _differs(ours, theirs, tolerance, scale):
                return f"holds {ours:.7} where eager has {theirs:.7}"
        for mean in ("mean", "scale"):
            if _differs(got[mean], wanted[mean], tolerance, scale):
                return f"has a mean magnitude of {got[mean]:.7}, not {wanted[mean]:.7}"
        return ""
    if type(got) is type(wanted) is float:
        if abs(got - wanted) <= tolerance * (abs(wanted) + floor):
            return ""
    elif got == wanted and type(got) is type(wanted):
        return ""
    ours, theirs = (x["kind"] if isinstance(x, dict) else repr(x) for x in (got, wanted))
    return f"is {ours:.200}, not {theirs:.200}"
