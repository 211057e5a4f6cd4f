"""One page, with no other file: operators by dtype, for one backend or several side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode

import jinja2

from .._checking.plan import DTYPES, MODES
from .._checking.results import SEVERITY, Check, Report
from .unlocking import most_wanted


@dataclass
class _Table:
    """A column is a report's number, and a dtype if the rows are operators."""

    title: str
    rows: dict[str, dict[tuple[int, str], Check]] = field(default_factory=dict)

    @property
    def columns(self) -> list[tuple[int, str]]:
        order = {dtype: place for place, dtype in enumerate(DTYPES)}
        used = {column for cells in self.rows.values() for column in cells}
        return sorted(used, key=lambda column: (column[0], order.get(column[1], 99), column[1]))

    def spans(self) -> Counter[int]:
        return Counter(number for number, _ in self.columns)

    def checks(self, number: int) -> list[Check]:
        return [c for row in self.rows.values() for (own, _), c in row.items() if own == number]

    def counts(self, number: int) -> Counter[str]:
        return Counter(check.result for check in self.checks(number))

    def modes(self, number: int) -> list[str]:
        return [m for m in MODES if any(m in check.modes for check in self.checks(number))]

    def fold_dtypes(self) -> None:
        """If each operator ran in one dtype, a rare one goes in the row's name, not a column."""
        dtypes = {name: {dtype for _, dtype in row} for name, row in self.rows.items()}
        if dtypes and all(len(own) == 1 for own in dtypes.values()):
            single = {name: min(own) for name, own in dtypes.items()}
            usual = mode(single.values())
            self.rows = {
                name if single[name] == usual else f"{name}, in {single[name]}": {
                    (number, usual): check for (number, _), check in row.items()
                }
                for name, row in self.rows.items()
            }


def page(reports: Sequence[Report]) -> str:
    tables = [_Table("Contract with PyTorch"), _Table("Models"), _Table("Operators")]
    for number, report in enumerate(reports):
        for check in report.checks:
            table = tables[2 if check.operator else check.behaviour == "models"]
            row = table.rows.setdefault(check.operator or check.name, {})
            row[number, check.dtype or ""] = check
    tables[2].rows = dict(sorted(tables[2].rows.items(), key=lambda row: row[0].lower().strip("_")))
    tables[2].fold_dtypes()
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return pages.get_template("scorecard.html").render(
        reports=reports,
        tables=[table for table in tables if table.rows],
        results=SEVERITY,
        wanted=[most_wanted(report.checks) for report in reports],
    )


def joined(reports: Sequence[Report]) -> list[Report]:
    """Runs of one backend on one device share a column, unless they have a check in common."""
    found: list[Report] = []
    for report in reports:
        names = {check.name for check in report.checks}
        for place, other in enumerate(found):
            is_same = (other.backend, other.device) == (report.backend, report.device)
            if is_same and names.isdisjoint(check.name for check in other.checks):
                found[place] = Report(other.backend, other.device, other.checks + report.checks)
                break
        else:
            found.append(report)
    return found
