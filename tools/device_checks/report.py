"""The file to send back. It is written after each result, so it is there however a run ends."""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .outcomes import FINDINGS
from .processes import Job, Result


class Report:
    def __init__(self, path: Path, facts: dict[str, Any]) -> None:
        self.path, self.facts, self._started = path, facts, time.monotonic()
        self.results: dict[str, Result] = {}
        self.write()

    def expect(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.results[job.name] = Result(job.name, "not run", "the run ended before its result")
        self.write()

    def note(self, result: Result) -> None:
        self.results[result.name] = result
        self.write()
        print(f"[{self._seconds():3.0f} s] {result.name}: {result.status}", file=sys.stderr)

    @property
    def exit_code(self) -> int:
        statuses = {result.status for result in self.results.values()}
        return 1 if statuses & {*FINDINGS} else 2 if "not run" in statuses or not statuses else 0

    def write(self) -> None:
        document = {
            "format": 1,
            **self.facts,
            "seconds": round(self._seconds()),
            "exit_code": self.exit_code,
            "results": [dataclasses.asdict(result) for result in self.results.values()],
        }
        self.path.write_text(json.dumps(document, indent=1) + "\n", "utf-8")

    def __str__(self) -> str:
        results = self.results.values()
        lines = [f"{result.status:11}  {result.name}: {result.summary}" for result in results]
        if lacking := self.facts.get("missing"):
            lines.append(f"Missing: {', '.join(lacking)}")
        counts = ", ".join(f"{n} {name}" for name, n in Counter(r.status for r in results).items())
        return "\n".join([*lines, f"{counts}, in {self._seconds():.0f} s. Send back {self.path}"])

    def _seconds(self) -> float:
        return time.monotonic() - self._started
