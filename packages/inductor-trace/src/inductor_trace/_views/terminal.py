"""The one-screen summary, and the details of a line or a kernel."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from .._analysis import account
from .._analysis.findings import findings, why_no_times
from .._analysis.ranks import Ranks
from .._analysis.totals import Total, Totals, compile_phases
from .._common.text import counted, plain
from .._format import words
from .._format.gaps import incomplete_note
from .._format.layout import REPORT
from .._format.model import Call, Graph, Source, Trace, Unfused
from .._format.places import Places
from .._format.times import Memory, RunTime
from . import measured
from .screen import Screen

_FINDINGS, _KERNELS, _LINES, _MODULES, _PAIRS, _GAPS, _CALLS = 3, 5, 4, 3, 2, 3, 12
_HOLDERS, _CURVE_WIDTH, _SMALLEST_PART = 6, 60, 0.01
_COLOURS = {"error": "bold red", "warning": "bold yellow", "cost": "bold"}


class Terminal(Screen):
    def __init__(self, trace: Trace, folder: Path, named: Path, stderr: bool = False) -> None:
        """`named` is the folder or archive as the user gave it."""
        super().__init__(stderr)
        self._ranks, self._named = Ranks(trace), named
        self.trace = self._ranks.deduplicated
        self._totals = Totals(self.trace)
        self._places = Places(trace, folder)

    def summary(self) -> None:
        self._overview()
        self._findings()
        if run := self.trace.run_time:
            self._run_time(run)
        if memory := self.trace.memory:
            self._memory(memory)
        if self._totals.kernels:
            self._kernels()
            self._lines_and_modules()
            self._not_fused()
        self._footer()

    def calls(self, title: str, calls: Sequence[tuple[Graph, Call]]) -> None:
        """Each call with its lines and its unfused neighbours, the costliest first."""
        self._line((title, "bold"), f": {counted(len(calls), 'call')}")
        self._incomplete()
        for graph, call in sorted(calls, key=lambda pair: -self._totals.cost(pair[1]))[:_CALLS]:
            self._line()
            self._line((call.kernel, "bold"), wrap=True)
            self._line(f"  graphs/{graph.id}/{graph.code_file}:{call.code_line}  ", _figures(call))
            self._table(
                [f"{source.share:.0%}", self._place(source), *self._context(graph, source)]
                for source in call.sources[:5]
            )
            if len(call.sources) > 5:
                self._line((f"  and {counted(len(call.sources) - 5, 'more line')}", "dim"))
            index = graph.calls.index(call)
            pairs = [pair for pair in graph.unfused if index in (pair.first, pair.second)]
            for pair in sorted(pairs, key=lambda pair: -(pair.bytes or 0))[:4]:
                self._line(("  not fused ", "dim"), self._ends(pair), f"  {pair.reason}", wrap=True)
        if len(calls) > _CALLS:
            self._line()
            self._line((f"and {len(calls) - _CALLS} more; --json lists them all", "dim"))

    def _overview(self) -> None:
        trace = self.trace
        kinds = Counter(graph.kind for graph in trace.graphs)
        facts = [counted(len(trace.graphs), "graph")]
        if kinds:
            cached = sum(bool(graph.cached) for graph in trace.graphs)
            parts = [f"{count} {kind}" for kind, count in kinds.items()]
            facts[0] += f" ({', '.join(parts)}{f'; {cached} cached' if cached else ''})"
        facts += [
            counted(sum(len(graph.calls) for graph in trace.graphs), "kernel call"),
            counted(len(trace.graph_breaks), "graph break"),
            counted(len(trace.recompiles), "recompile"),
        ]
        if trace.failures:
            facts.append(counted(len(trace.failures), "failed compile"))
        self._line((", ".join(facts), "bold"), wrap=True)
        if self._ranks.note:
            self._line(self._ranks.note, wrap=True)
        self._incomplete()
        if note := why_no_times(trace, self._totals):
            self._line((note, "yellow"), wrap=True)

    def _incomplete(self) -> None:
        if note := incomplete_note(self.trace):
            self._line((note, "red"), wrap=True)

    def _findings(self) -> None:
        found = findings(self.trace, self._totals, self._ranks.differences)
        if not found:
            return
        more = f" ({_FINDINGS} of {len(found)})" if len(found) > _FINDINGS else ""
        self._heading(f"Fix first{more}")
        for number, item in enumerate(found[:_FINDINGS], 1):
            place = f"  {self._places.place(item.file, item.line)}" if item.file else ""
            code = f"  {self._places.code(item.file, item.line)}"
            title = (item.title, _COLOURS[item.severity])
            self._line(f"{number}. ", title, (place, "cyan"), (code, "dim"))
            self._line(f"   {item.reason}")
            if item.remedy:
                self._line((f"   {item.remedy}", "green"))

    def _run_time(self, run: RunTime) -> None:
        self._heading(f"Time ({measured.whole_time(run)})")
        self._table(
            (
                [
                    f"{cost.share:.0%}",
                    words.duration(cost.time_us),
                    account.NAMES[cost.part],
                    *self._quote(
                        *((line.file, line.line) if (line := cost.line) else (None, None))
                    ),
                ]
                for cost in account.costs(run)
                if cost.share >= _SMALLEST_PART
            ),
            numbers=2,
        )
        for text in (measured.steps(run, self._places), *measured.shapes(run, self._places)[:1]):
            self._line(f"  {text}")
        if self.trace.memory:
            self._line((f"  {measured.SLOWED}", "yellow"))

    def _memory(self, memory: Memory) -> None:
        self._heading(f"Memory (peak {measured.peak(memory, self._places)})")
        self._line(f"  {measured.roles(memory)}", wrap=True)
        self._table(
            (
                [
                    f"{held.bytes / (memory.peak_bytes or 1):.0%}",
                    words.size(held.bytes),
                    held.role,
                    f"x{held.tensors}",
                    *self._quote(held.file, held.line, "no source line"),
                ]
                for held in memory.lines[:_HOLDERS]
            ),
            numbers=2,
        )
        if memory.step[1:] and self._console.encoding.startswith("utf"):
            self._line("  Over that step: ", (measured.curve(memory.step, _CURVE_WIDTH), "magenta"))

    def _quote(self, file: str | None, line: int | None, unknown: str = "") -> list[Text]:
        place = self._places.place(file, line) if file else unknown
        return [Text(plain(place), "cyan"), Text(plain(self._places.code(file, line)), "dim")]

    def _kernels(self) -> None:
        totals = self._totals
        whole = f" ({words.duration(totals.time_us)} in all)" if totals.timed else ""
        self._heading(f"Kernels by {totals.unit}{whole}")
        rows = []
        for total in totals.kernels[:_KERNELS]:
            call = total.parts[0][2]
            rate = ""
            if totals.timed and total.bound == "compute" and total.gflops_per_s:
                rate = f"{total.gflops_per_s:.0f} GFLOP/s"
            elif totals.timed and total.gb_per_s:
                rate = f"{total.gb_per_s:.1f} GB/s"
            rows.append(
                [
                    *self._amount(total),
                    words.clip(call.kernel, max(24, self._console.width - 76)),
                    f"x{len(total.parts)}",
                    Text(total.bound or "", "magenta" if total.bound == "memory" else ""),
                    rate,
                    self._place(call.sources[0] if call.sources else None),
                ]
            )
        self._table(rows, numbers=2)

    def _lines_and_modules(self) -> None:
        if self._totals.lines:
            self._heading("Source lines")
        self._table(
            (
                [
                    *self._amount(total),
                    Text(self._places.place(*total.key), "cyan"),
                    f"{total.share_of('backward'):.0%} backward"
                    if total.share_of("backward")
                    else "",
                    Text(plain(self._places.code(*total.key)), "dim"),
                ]
                for total in self._totals.lines[:_LINES]
            ),
            numbers=2,
        )
        if len(self._totals.layers) > 1:
            self._heading("Modules")
            rows = ([*self._amount(total), total.key] for total in self._totals.layers[:_MODULES])
            self._table(rows, numbers=2)

    def _not_fused(self) -> None:
        # Users expect that a library call is not fused, so other causes come first.
        groups = [group for group in self._totals.unfused_groups if group.bytes]
        groups.sort(key=lambda group: group.example.cause == "library call")
        if groups:
            self._heading("Not fused")
        for group in groups[:_PAIRS]:
            size = words.size(group.bytes)
            where = f"  {size} through memory in {counted(group.count, 'place')}"
            self._line("  ", self._ends(group.example), where, f" ({group.graph.kind})")
            self._line(f"    {group.example.reason}")

    def _footer(self) -> None:
        self._line()
        phases = compile_phases(self.trace)
        if whole := sum(seconds for _, seconds in phases):
            parts = ", ".join(f"{phase} {seconds / whole:.0%}" for phase, seconds in phases[:4])
            self._line((f"Compile time {words.duration(whole * 1e6)}", "bold"), f": {parts}")
        gaps = self.trace.gaps
        for gap in gaps[:_GAPS]:
            self._line(("Not collected", "yellow"), f": {gap.part}: {gap.reason}")
        if len(gaps) > _GAPS:
            self._line(("Not collected", "yellow"), f": {len(gaps) - _GAPS} more, in the report")
        report = self._named / REPORT
        make = f"run inductor-trace report {shlex.quote(str(self._named))}"
        self._line(
            ("Report", "bold"), f": {report.resolve() if report.exists() else make}", wrap=True
        )

    def _amount(self, total: Total[Any]) -> list[str | Text]:
        return [f"{total.share:.0%}", self._totals.format_cost(total.cost)]

    def _place(self, source: Source | None) -> Text:
        place = self._places.place(source.file, source.line) if source else "no source line"
        return Text(plain(place) + ("~" if source and source.inferred else ""), "cyan")

    def _context(self, graph: Graph, source: Source) -> list[str | Text]:
        code = Text(plain(self._places.code(source.file, source.line)), "dim")
        return ["" if self.trace.imported else self._totals.module_name(graph, source.module), code]

    def _ends(self, pair: Unfused) -> Text:
        return Text(" -> ").join(map(self._place, (pair.first_source, pair.second_source)))


def _figures(call: Call) -> str:
    figures = [
        None if call.time_us is None else f"{words.duration(call.time_us)} x {call.runs}",
        None if call.bytes is None else words.size(call.bytes),
        None if call.flops is None else f"{call.flops / 1e6:.3g} MFLOP",
        None if call.gb_per_s is None else f"{call.gb_per_s:.1f} GB/s",
        None if call.bound is None else f"{call.bound}-bound",
    ]
    return ", ".join(filter(None, figures))
