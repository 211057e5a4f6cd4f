"""Finds the first difference between two records of a call, from `calls.record`."""

from __future__ import annotations

from typing import Any

FINE, COARSE = 1e-3, 6e-2  # the tolerances in full and in half precision


def difference(eager: dict[str, Any], traced: dict[str, Any], coarse: bool = False) -> str:
    """The first value in which two records of a call differ, in words; else nothing."""
    if "skipped" in eager or "skipped" in traced:
        return ""
    if "error" in eager or "error" in traced:
        if "error" in eager and "error" in traced:
            return ""
        if "error" in eager:
            return f"it returns, where eager raises {eager['error']}"
        return str(traced["error"])
    tensors = {path: value for path, value in eager.items() if isinstance(value, dict)}
    coarse = coarse or any("float16" in value["kind"] for value in tensors.values())
    # A gradient that is zero but for rounding has no scale of its own.
    floor = max((v["mean"] for p, v in tensors.items() if p.startswith("the grad")), default=0)
    for path, wanted in eager.items():
        if path not in traced:
            # Libraries keep private caches in eager mode alone.
            lost = path in tensors and "._" not in path
            if path.startswith("the grad"):
                lost = "no gradients" not in traced
            if lost or path.startswith("result"):
                return f"{path} is missing"
        elif text := _differs(
            traced[path], wanted, COARSE if coarse else FINE, floor * path.startswith("the grad")
        ):
            return f"{path} {text}"
    return ""


def _differs(got: Any, wanted: Any, tolerance: float, floor: float = 0) -> str:
    if isinstance(got, dict) and isinstance(wanted, dict):
        if got["kind"] != wanted["kind"]:
            return f"is {got['kind']}, not {wanted['kind']}"
        tolerance *= "float" in got["kind"] or "complex" in got["kind"]
        scale = wanted["mean"] + floor / 10
        for ours, theirs in zip(got["values"], wanted["values"], strict=True):
            if _differs(ours, theirs, tolerance, scale):
                return f"holds {ours:.7} where eager has {theirs:.7}"
        if _differs(got["mean"], wanted["mean"], tolerance, scale):
            return f"has a mean magnitude of {got['mean']:.7}, not {wanted['mean']:.7}"
        return ""
    if type(got) is type(wanted) is float:
        if abs(got - wanted) <= tolerance * (abs(wanted) + floor):
            return ""
    elif got == wanted and type(got) is type(wanted):
        return ""
    ours, theirs = (x["kind"] if isinstance(x, dict) else repr(x) for x in (got, wanted))
    return f"is {ours:.200}, not {theirs:.200}"
