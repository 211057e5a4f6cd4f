"""`diagnosis.json`: what `diagnose` found, and all that it needs to resume."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from .failure import Kind
from .watching import Checked, Fault

DIAGNOSIS_FORMAT, DIAGNOSIS_FILE = 1, "diagnosis.json"


class Finding(Struct, kw_only=True):
    kind: Kind
    stage: str = ""
    function: str
    message: str
    ops: list[str] = []
    repro: str | None = None  # a path inside the folder
    workaround: str | None = None  # only one that is verified
    effect: str = ""  # what the workaround turns off
    # Eager's time over compiled code's, without the workaround and with it.
    speedup: tuple[float | None, float | None] = (None, None)
    notes: list[str] = []
    done: Literal["found", "minified", "finished"] = "found"
    fault: Fault
    behind: str = ""  # the workaround without which the program does not come this far


class Diagnosis(Struct, kw_only=True):
    format: int = DIAGNOSIS_FORMAT
    command: list[str]
    fingerprint: str
    status: Literal["unfinished", "budget_spent", "finished"] = "unfinished"
    checked_calls: int = 0
    findings: list[Finding] = []
    checked: list[Checked] = []
    traced_calls: int = 0  # calls of compiled functions that were compared across two runs
    not_checked: list[str] = []
    exit_code: int | None = None  # of the program; None if it was stopped
    fails_in_eager: bool = False
    functions: int = 0
    seconds: float = 0  # of the first run
    runs: Literal["none", "graphs", "all"] = "none"  # which checking runs are done
    machine_fault: str = ""  # which left it unfinished

    @property
    def passed(self) -> bool:
        # That an export is right says nothing of what was compiled from it.
        graphs = [graph for graph in self.checked if graph.compiler != "export"] or self.checked
        ended_well = self.status == "finished" and not (self.findings or self.exit_code)
        return ended_well and any(graph.checked for graph in graphs)
