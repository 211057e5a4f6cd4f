"""A report as text. The details come first, so that the totals are what stays on the screen."""

from __future__ import annotations

import shlex
import tempfile
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from .._checking.results import Check, Report, summary
from .._common.text import counted, plain
from .folder import write_script
from .gate import Comparison
from .unlocking import most_wanted

_COLOURS = {"pass": "green", "warning": "yellow", "refused": "blue", "fell_back": "blue"}
_MOST_SCRIPTS, _MOST_LINES, _MOST_MISSING = 5, 20, 10


def show(report: Report, comparison: Comparison | None, folder: Path | None) -> None:
    listed = [check for check in report.checks if check.result != "pass"]
    if comparison:
        names = {*comparison.new, *(change.name for change in comparison.worse)}
        listed = [check for check in listed if check.name in names]
    _details(listed, folder)
    _models([check for check in report.checks if check.behaviour == "models"])
    _totals(report.checks)
    _say(summary(report), "bold")
    if comparison:
        for word, changes in (("better", comparison.better), ("worse", comparison.worse)):
            for change in changes:
                _say(f"{word}: {change.name}: {change.before} -> {change.after}")
        counts = f"{len(comparison.worse)} worse, {len(comparison.better)} better"
        new = f"; it lacks {counted(len(comparison.new), 'check')}" * bool(comparison.new)
        _say(f"Against the baseline: {counts}{new}", "bold")


def _details(checks: Sequence[Check], folder: Path | None) -> None:
    mild = [check for check in checks if check.operator and not check.failed]
    scripts: Counter[str] = Counter()
    if len(mild) > _MOST_LINES:
        for result in dict.fromkeys(check.result for check in mild):
            names = dict.fromkeys(str(check.operator) for check in mild if check.result == result)
            _say(f"{result}: {textwrap.shorten(', '.join(names), 1000)}", _COLOURS[result])
        checks = [check for check in checks if check.failed or not check.operator]
    for check in sorted(checks, key=lambda check: (check.failed, not check.torch_fault)):
        _say(str(check), _COLOURS.get(check.result, "red"))
        if not (check.failed and check.program):
            continue
        if check.behaviour == "models":
            folder = folder or Path(tempfile.mkdtemp(prefix="aot-utils-"))
            script = write_script(folder, check).absolute()
            command = ["aoti-minifier", "diagnose", "-o", str(script.with_suffix("")), str(script)]
            _say(f"  to shrink it: {shlex.join(command)}")
            continue
        # The checks of one behaviour tend to fail together; -k shows the program of any.
        is_wanted = not check.torch_fault or len(checks) == 1
        if is_wanted and scripts[check.behaviour] < (_MOST_SCRIPTS if check.operator else 1):
            scripts[check.behaviour] += 1
            _say(f"\n{textwrap.indent(check.program, '    ')}")
    if scripts.total() < sum(c.failed and c.behaviour != "models" for c in checks):
        _say("-k with the name of a check prints its script, and -o DIR saves them all.")
    if checks or mild:
        _say("")


def _models(checks: Sequence[Check]) -> None:
    for check in checks:
        share = "not known" if check.share is None else f"{check.share:.0%}"
        _say(f"{check.name:30}{check.result:11}in the backend: {share}")
    if wanted := most_wanted(checks):
        _say(f"\n{'Ran in PyTorch, most wanted first':56}{'checks':>7}{'calls':>7}  then whole")
        for m in wanted[:_MOST_MISSING]:
            _say(f"{m.operator:56}{m.checks:7}{m.calls:7}{m.complete:12}")
        _say(f"and {len(wanted) - _MOST_MISSING} more\n" if len(wanted) > _MOST_MISSING else "")


def _totals(checks: Sequence[Check]) -> None:
    rows: dict[str, Counter[str]] = {}
    for check in checks:
        rows.setdefault(check.dtype or check.behaviour, Counter())[check.result] += 1
    for check in checks:
        for mode, result in check.modes.items():
            rows.setdefault(mode, Counter())[result] += 1
    for name, counts in rows.items():
        cells = (
            Text(f"{n} {result}", _COLOURS.get(result, "bold red")) for result, n in counts.items()
        )
        _console().print(Text(f"{name:16}") + Text(", ").join(cells))


def _say(text: str, style: str = "") -> None:
    _console().print(Text("\n".join(map(plain, text.split("\n"))), style))


def _console() -> Console:
    return Console(highlight=False, soft_wrap=True)
