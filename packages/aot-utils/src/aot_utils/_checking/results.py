"""What the checker finds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from .._common.text import counted

Result = Literal["pass", "wrong", "warning", "refused", "fell_back", "crashed", "timeout"]
FAILURES = ("wrong", "crashed", "timeout")
SEVERITY = {"pass": 0, "warning": 1, "fell_back": 2, "refused": 3} | dict.fromkeys(FAILURES, 4)
NOTHING_PROVEN = "The backend itself computed none of these correctly, so nothing is proven."


class BackendLoadError(Exception):
    """The backend, or the device, cannot be used. The message is one line that names the cause."""


@dataclass(frozen=True)
class Check:
    name: str
    behaviour: str
    result: Result
    detail: str = ""
    expected: str | None = None
    actual: str | None = None
    cause: str | None = None
    """The mistake that most often causes this result."""
    program: str | None = None
    """A script that shows it, for any result but `pass`."""
    seconds: float = 0.0
    fallback: str | None = None
    """The sign that all or part of it ran elsewhere. A `warning` can have one too."""
    torch_fault: bool = False
    """Whether it ends the same way with torch's own `aot_eager`, or eager cannot run it."""
    operator: str | None = None
    dtype: str | None = None
    modes: dict[str, Result] = field(default_factory=dict, hash=False)
    """For an operator, the result of each mode that it has samples for."""
    share: float | None = None
    """For a model, the part of its operators that ran in the backend, if that is known."""
    missing: dict[str, int] = field(default_factory=dict, hash=False)
    """For a model, how often each of the others ran in PyTorch."""

    @property
    def failed(self) -> bool:
        return self.result in FAILURES

    @property
    def computed(self) -> bool:
        """Whether the backend itself gave eager's results."""
        in_part = self.result == "fell_back" and bool(self.share)
        return in_part or (self.result in ("pass", "warning") and self.fallback is None)

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.result}" + (f": {self.detail}" if self.detail else "")]
        for label, text in (("expected", self.expected), ("actual", self.actual)):
            lines += [] if text is None else [f"  {label + ':':9} {text}"]
        if self.torch_fault and self.failed:
            lines.append("  torch's fault: it also fails with aot_eager")
        lines += [f"  likely cause: {self.cause}"] if self.cause else []
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    backend: str
    device: str
    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        """Whether no check was wrong, crashed or timed out, and the backend computed one."""
        checks = self.checks
        return any(check.computed for check in checks) and not any(c.failed for c in checks)

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(check.result for check in self.checks))

    def __str__(self) -> str:
        others = (str(check) for check in self.checks if check.result != "pass")
        return "\n".join([*others, summary(self)])


def summary(report: Report) -> str:
    counts = ", ".join(f"{count} {result}" for result, count in report.counts.items())
    line = f"{report.backend} on {report.device}: {counts}"
    if torchs := sum(check.failed and check.torch_fault for check in report.checks):
        failures = counted(sum(check.failed for check in report.checks), "failure")
        line += f"\nOf {failures}, torch's own aot_eager has {torchs} too."
    return line if any(check.computed for check in report.checks) else f"{line}\n{NOTHING_PROVEN}"
