"""What the checker finds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

Result = Literal["pass", "wrong", "warning", "refused", "fell_back", "crashed", "timeout"]
FAILURES = ("wrong", "crashed", "timeout")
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

    @property
    def failed(self) -> bool:
        return self.result in FAILURES

    @property
    def computed(self) -> bool:
        """Whether the backend itself gave eager's results."""
        return self.result in ("pass", "warning") and self.fallback is None

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.result}" + (f": {self.detail}" if self.detail else "")]
        for label, text in (("expected", self.expected), ("actual", self.actual)):
            lines += [] if text is None else [f"  {label + ':':9} {text}"]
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
    return line if any(check.computed for check in report.checks) else f"{line}\n{NOTHING_PROVEN}"
