"""How a process that ended by itself is judged, from its exit code and what it wrote."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

# "unavailable" is a peer of a benchmark that cannot run here, which is no fault of the toolkit's.
Status = Literal["pass", "failed", "crashed", "timeout", "not run", "unavailable"]
FINDINGS: tuple[Status, ...] = ("failed", "crashed", "timeout")
JUNIT = "junit.xml"


@dataclass(frozen=True)
class Ended:
    code: int
    stdout: str
    stderr: str
    folder: Path


Reader = Callable[[Ended], tuple[Status, str]]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def by_exit_code(ended: Ended) -> tuple[Status, str]:
    """For a command that keeps the toolkit's exit codes, and ends with a summary."""
    if ended.code == 0:
        return "pass", _last_line(ended.stdout)
    said = _last_line(ended.stdout) if ended.code == 1 and "Traceback" not in ended.stderr else ""
    said = said or _last_line(ended.stderr) or f"exit code {ended.code}"
    return "not run" if ended.code == 2 else "failed", said


def by_selftest(ended: Ended) -> tuple[Status, str]:
    try:
        # A device's runtime may print too.
        start = ended.stdout.index('{\n "format"')
        cases = json.JSONDecoder().raw_decode(ended.stdout, start)[0]["cases"]
    except ValueError:
        return by_exit_code(ended) if ended.code else ("failed", "it printed no result")
    if failed := [case["name"] for case in cases if not case["ok"]]:
        return "failed", ", ".join(failed)
    return by_exit_code(ended) if ended.code else ("pass", f"{len(cases)} passed")


def by_pytest(ended: Ended) -> tuple[Status, str]:
    """pytest exits with 0 also if it has skipped everything."""
    if not (ended.folder / JUNIT).exists():
        return "failed", _last_line(ended.stderr) or "pytest wrote no results"
    tests = list(ElementTree.parse(ended.folder / JUNIT).iter("testcase"))
    failed = [t.attrib["name"] for t in tests if any(x.tag in ("failure", "error") for x in t)]
    skipped = [x.get("message", "") for test in tests for x in test.iter("skipped")]
    passed = f"{len(tests) - len(failed) - len(skipped)} passed"
    if failed:
        return "failed", f"{passed}; failed: {', '.join(failed)}"
    if skipped or not tests:
        return "not run", "; ".join([f"{passed}, {len(skipped)} skipped", *dict.fromkeys(skipped)])
    return ("failed", _last_line(ended.stdout)) if ended.code else ("pass", passed)
