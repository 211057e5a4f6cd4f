"""What got worse since a baseline."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from .._checking.results import SEVERITY, Check, Report, Result


@dataclass(frozen=True)
class Change:
    name: str
    before: str
    after: str


@dataclass(frozen=True)
class Comparison:
    """`new` are the checks that the baseline lacks. They cannot have got worse."""

    worse: tuple[Change, ...]
    better: tuple[Change, ...]
    new: tuple[str, ...]


def check_comparable(baseline: Report, device: str, names: Collection[str]) -> None:
    if baseline.device.partition(":")[0] != device.partition(":")[0]:
        raise ValueError(f"the baseline is for {baseline.device}, and this run is for {device}")
    if not any(check.name in names for check in baseline.checks):
        raise ValueError("the baseline has none of this run's checks")


def compare(baseline: Report, report: Report) -> Comparison:
    known = {check.name: check for check in baseline.checks}
    pairs = [(known[check.name], check) for check in report.checks if check.name in known]
    worse = [Change(new.name, *found) for old, new in pairs if (found := _decline(old, new))]
    better = [
        Change(new.name, found[1], found[0])
        for old, new in pairs
        if not _decline(old, new) and (found := _decline(new, old))
    ]
    new = (check.name for check in report.checks if check.name not in known)
    return Comparison(tuple(worse), tuple(better), tuple(new))


def _ranked(check: Check) -> Result:
    """A warning must not hide a fallback."""
    return "fell_back" if check.result == "warning" and check.fallback else check.result


def _decline(old: Check, new: Check) -> tuple[str, str] | None:
    """A known failure must not hide a new one: in another mode, or of the backend's own."""
    for mode in (mode for mode in old.modes if mode in new.modes):
        if SEVERITY[new.modes[mode]] > SEVERITY[old.modes[mode]]:
            return f"{mode} {old.modes[mode]}", new.modes[mode]
    # The whole result of an operator depends on which modes were chosen.
    if old.modes and new.modes and old.modes.keys() != new.modes.keys():
        return None
    if SEVERITY[_ranked(new)] > SEVERITY[_ranked(old)]:
        return _ranked(old), _ranked(new)
    if old.failed and new.failed and old.torch_fault and not new.torch_fault:
        return "torch's fault", "the backend's"
    if old.share is not None and new.share is not None and new.share < old.share:
        return f"{old.share:.1%} in the backend", f"{new.share:.1%}"
    return None
