"""What a failure is, and when two are the same."""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

Kind = Literal["compile", "runtime", "accuracy", "crash", "timeout"]


class Failure(Struct, frozen=True):
    """How a program fails. Two failures are the same if `kind`, `stage` and `signature` are."""

    kind: Kind
    stage: str  # lowering, kernel, wrapper, link, compile (any of those), load, run or compare
    signature: str
    message: str  # one line
    details: str = ""  # the traceback or the compiler's output

    def same_as(self, other: Failure) -> bool:
        return (self.kind, self.stage, self.signature) == (other.kind, other.stage, other.signature)

    def contains(self, text: str) -> bool:
        return text in self.message or text in self.details

    def __str__(self) -> str:
        return f"{self.kind} failure ({self.stage}): {self.message}"


class Mismatch(Struct, frozen=True):
    """One result that differs from eager's. It is decoded from the harness's class of this name."""

    role: Literal["output", "input", "gradient"]
    index: int | None  # None if the number of outputs is wrong
    call: int  # counted from 0
    cause: str  # dtype, shape, nan, values or aliasing, or random if it cannot be compared
    message: str
    elements: int = 0  # how many differ
    largest: float | None = None  # the largest absolute difference, if it is finite

    def __str__(self) -> str:
        role = "the gradient of input" if self.role == "gradient" else self.role
        name = "outputs" if self.index is None else f"{role} {self.index}"
        return f"{name}{' of the second call' * bool(self.call)} {self.message}"


class Unsure(Struct, frozen=True):
    """Results that are past the tolerance or random, although no fault was found."""

    differences: list[Mismatch]
    explained: bool  # False if the operators could not be tested, which makes this no pass
    reason: str  # why they are taken for no fault, or why that could not be checked


class Report(Struct, frozen=True):
    """Why a query is no clean pass. It is decoded from the harness's class of this name."""

    kind: Literal[
        "compile", "runtime", "accuracy", "invalid", "environment", "explained", "inconclusive"
    ]
    stage: str
    message: str
    cause: str = ""
    details: str = ""
    mismatches: list[Mismatch] = []


# In order: what differs between two graphs with the same fault, and what replaces it.
_CHANGING = [
    (r"\(.*\) API call failed at .*", " failed"),
    (r"(?:/[^/\s:'\"]+){2,}", "<path>"),
    (r"\b(?:cpp|triton)_\w*fused\w*", "<kernel>"),
    (r"\b(?:(?:in_out|in|out)_ptr\d+|buf\d+\w*|arg\d+_\d+)", "<buffer>"),
    (r"%\w+", "<node>"),
    (r"\b0x[0-9a-fA-F]+|\b[a-z0-9]{32,}\b", "N"),
    # The width of a type, as in int64 or float16, is part of the fault.
    (r"\b(?!u?int\d|b?float\d|complex\d|c10\b)([A-Za-z_]\w*?)_?\d+\b", r"\1"),
    (r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?:x\d+)*L?", "N"),
    (r"N(?:, ?N)+,?|N,(?=\))", "N"),
    (r"\s+", " "),
]


def signature(text: str) -> str:
    """`text` without the names, numbers and paths that change as a graph shrinks."""
    for pattern, replacement in _CHANGING:
        text = re.sub(pattern, replacement, text)
    return text.strip()[:300]


def from_report(report: Report, log: str) -> Failure:
    """The failure that the harness reported, in a process that wrote `log`."""
    kind, stage, message, details = report.kind, report.stage, report.message, report.details
    if kind == "accuracy":
        return Failure("accuracy", stage, report.cause, message, details)
    if kind == "runtime":
        # AOTInductor's C interface may print the real error, and raise one that says little.
        for pattern in (r"Exception in aoti_torch: (.+)", r"^Error: (.+)"):
            if "API call failed" in message and (found := re.search(pattern, log, re.MULTILINE)):
                message = found[1]
        return Failure("runtime", stage, signature(message), message, f"{log}{details}")
    return Failure("compile", stage, f"{report.cause}: {signature(message)}", message, details)


def from_death(cause: str, stage: str, log: str) -> Failure:
    """The failure of a process that died in `stage`, with its abort message if it printed one."""
    printed = re.findall(r"what\(\):\s*(.+)|(Assertion .+ failed)", log)
    message = ": ".join([cause, *filter(None, printed[0])]) if printed else cause
    return Failure("crash", stage, signature(message), message, log)
