"""A diff in the terminal, and as a page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from .._analysis.diff.model import Change, Diff, GraphTime, Line, Measure
from .._common.text import counted, plain
from .._format import words
from .screen import Screen
from .templates import render_page

_CHANGES, _LINES, _NOTES = 20, 3, 3


class DiffScreen(Screen):
    def show(self, diff: Diff, same: str = "No changes.") -> None:
        self._line((headline(diff) if diff.changes or diff.is_partial else same, "bold"), wrap=True)
        for reason in (*diff.incomplete, *diff.untimed)[:_NOTES]:
            self._line((reason, "red"), wrap=True)
        for change in diff.changes[:_CHANGES]:
            self._change(change)
        if len(diff.changes) > _CHANGES:
            self._line()
            self._line((f"and {len(diff.changes) - _CHANGES} more; --json lists them all", "dim"))
        if diff.measures:
            self._heading("The whole run")
            self._table(map(measure_row, diff.measures), numbers=0)
        if diff.times:
            self._heading("Kernel time in one run")
        for time in diff.times:
            self._line(f"  {time.graph}  {both_times(time)}  ", (percent_change(time), "bold"))
            self._table(
                [
                    f"  {words.duration(item.before_us)} -> {words.duration(item.after_us)}",
                    Text(plain(item.line.name), "cyan"),
                    Text(plain(item.line.code), "dim"),
                ]
                for item in time.lines
            )
        for note in (*diff.noisy, *diff.notes)[:_NOTES]:
            self._line((note, "yellow"))

    def _change(self, change: Change) -> None:
        self._line()
        self._line((change.title, "bold"), f": {change.detail}")
        self._side("-", "red", change.before, change.lines_before)
        self._side("+", "green", change.after, change.lines_after)

    def _side(self, sign: str, colour: str, names: Sequence[str], lines: Sequence[Line]) -> None:
        if names:
            self._line((f"  {sign} {listed(names)}", colour))
        for line in lines[:_LINES]:
            self._line((f"  {sign} ", colour), (line.name, "cyan"), (f"  {line.code}", "dim"))


def headline(diff: Diff) -> str:
    counts = Counter(change.kind for change in diff.changes)
    kinds = ", ".join(f"{kind} ({count})" for kind, count in counts.items())
    if counts:
        return f"{counted(len(diff.changes), 'change')}: {kinds}"
    return "The comparison is incomplete, and found no change" if diff.is_partial else "No changes"


def both_times(time: GraphTime) -> str:
    sides = (time.before_us, time.before_range_us), (time.after_us, time.after_range_us)
    return " -> ".join(words.ranged(*side) for side in sides)


def percent_change(figure: GraphTime | Measure) -> str:
    remark = figure.caveat or "within noise" * figure.within_noise
    return ", ".join(filter(None, [f"{figure.percent:+.0f}%", remark]))


def measure_row(measure: Measure) -> tuple[str, str, str]:
    sides = (measure.before, measure.before_range), (measure.after, measure.after_range)
    both = (words.size(s[0]) if measure.subject == "memory" else words.ranged(*s) for s in sides)
    return measure.subject, " -> ".join(both), percent_change(measure)


def listed(names: Sequence[str]) -> str:
    counts = Counter(names).items()
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts)


def render_diff(diff: Diff, before: str, after: str) -> str:
    filters = both_times, percent_change, listed
    return render_page(
        "diff.html",
        filters,
        diff=diff,
        totals=list(_totals(diff)),
        headline=headline(diff),
        names=(before, after),
    )


def _totals(diff: Diff) -> Iterator[dict[str, Any]]:
    """What the page leads with. One that is missing has no `sides`, and says what it needs."""
    measures: dict[str, Measure] = {measure.subject: measure for measure in diff.measures}
    needs = {"step time": "--profile", "kernel time": "--profile", "memory": "--memory"}
    for subject in (*needs, "compile time"):
        if measure := measures.get(subject):
            values, change = (measure.before, measure.after), percent_change(measure)
        elif subject == "kernel time" and diff.times:
            values = sum(t.before_us for t in diff.times), sum(t.after_us for t in diff.times)
            noise = ", within noise" * all(time.within_noise for time in diff.times)
            graphs = counted(len(diff.times), "graph")
            change = f"{100 * (values[1] / values[0] - 1):+.0f}%{noise}; one run of {graphs}"
        else:
            yield {"title": subject, "needs": needs.get(subject)}
            continue
        show = words.size if subject == "memory" else words.duration
        sides = [(show(value), 100 * value / max(values)) for value in values]
        yield {"title": subject, "sides": sides, "change": change}
