"""The result of `tune` in the terminal."""

from __future__ import annotations

from pathlib import Path

from rich.text import Text

from .._common.text import counted, plain
from .._format import words
from .._format.layout import REPORT
from .._views.screen import Screen
from . import advice
from .race import TRACE
from .result import EAGER, Candidate, LineTimes, Tuning

_LINES = 6
# A line counts as slower if it has lost this much of eager's whole time, and a fifth of its own.
_LOST, _SLOWER = 0.02, 1.2
_TITLES = ("", "Speed-up", "A call", "p99", "First calls", "Pays after", "Peak", "Results")


class TuningScreen(Screen):
    def show(self, result: Tuning, folder: Path) -> None:
        work = result.workload
        share = f", {work.share:.0%} of the script's time" if work.share else ""
        self._line()
        self._line((f"{work.model}, {work.task} on {work.device}{share}", "bold"), wrap=True)
        self._line(advice.timed_on(work))
        self._line()
        timed = [candidate for candidate in result.candidates if candidate.speedup]
        rows = [_row(candidate, candidate.name == result.best) for candidate in timed]
        self._table([[Text(title, "dim") for title in _TITLES], *rows], numbers=0)
        for candidate in result.candidates:
            if candidate.problem:
                self._line((f"  {candidate.name}", "yellow"), f": {candidate.problem}", wrap=True)
        if result.lines:
            self._lines(result)
            self._line(f"  All lines and kernels: {(folder / TRACE / REPORT).resolve()}", wrap=True)
        self._line(f"  As a page: {(folder / REPORT).resolve()}", wrap=True)
        if result.notes:
            self._line()
        for note in result.notes:
            self._line((note, "yellow"), wrap=True)
        self._advice(result)

    def _lines(self, result: Tuning) -> None:
        whole = sum(line.eager_us for line in result.lines)

        def is_slower(line: LineTimes) -> bool:
            lost = line.compiled_us - line.eager_us
            return lost > _LOST * whole and line.compiled_us > _SLOWER * line.eager_us

        self._heading(f"By line, in one call: eager -> {result.best}")
        self._table(
            (
                [
                    words.duration(line.eager_us),
                    f"-> {words.duration(line.compiled_us)}",
                    Text("slower" * is_slower(line), "bold red"),
                    Text(plain(f"{Path(line.file).name}:{line.line}"), "cyan"),
                    Text(plain(line.code), "dim"),
                ]
                for line in sorted(result.lines, key=is_slower, reverse=True)[:_LINES]
            ),
        )

    def _advice(self, result: Tuning) -> None:
        self._line()
        if result.best == EAGER:
            others = [c for c in result.candidates if c.name != EAGER]
            if any(c.speedup and not c.problem for c in others):
                self._line(
                    ("Do not compile", "bold green"), ": nothing was surely faster than eager."
                )
            else:
                self._line(("Do not compile", "bold yellow"), ": no candidate has passed.")
            return
        self._line((f"Use {result.best}", "bold green"), f": {advice.gain(result)}", wrap=True)
        self._line(advice.where_to_paste(result.workload), wrap=True)
        self._line()
        for line in result.code.split("\n"):
            self._line(line, wrap=True)


def _row(candidate: Candidate, is_best: bool) -> list[str | Text]:
    ends, even = candidate.speedup_range, candidate.break_even_calls
    times = (candidate.call_us, candidate.p99_us, candidate.first_calls_us)
    return [
        Text(plain(candidate.name), "bold green" if is_best else ""),
        f"{candidate.speedup:.2f}x" + (f" ({ends[0]:.2f} to {ends[1]:.2f})" if ends else ""),
        *(words.duration(time) if time else "" for time in times),
        "" if candidate.name == EAGER else "never" if even is None else counted(even, "call"),
        words.size(candidate.peak_bytes) if candidate.peak_bytes else "unknown",
        {True: "match", False: "wrong", None: "not checked"}[candidate.correct],
    ]
