"""The one-screen summary, and the closer looks at a line or a kernel."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from .._folder import REPORT
from .._model import Call, Graph, Source, Trace, Unfused
from . import words
from .advice import findings
from .totals import Total, Totals, compile_phases

_FINDINGS, _KERNELS, _LINES, _MODULES, _PAIRS, _GAPS, _CALLS = 3, 5, 4, 3, 2, 3, 12
_COLOURS = {"error": "bold red", "warning": "bold yellow", "cost": "bold"}
# Where output is piped there is no width to fit.
_PIPE_WIDTH = 120


class Terminal:
    def __init__(self, trace: Trace, folder: Path, stderr: bool = False) -> None:
        self._trace, self._folder = trace, folder
        self._totals = Totals(trace)
        self._places = words.Places(trace, folder)
        self._console = Console(stderr=stderr, highlight=False)
        if not self._console.is_terminal:
            self._console.width = max(self._console.width, _PIPE_WIDTH)

    def summary(self) -> None:
        self._overview()
        self._findings()
        if self._totals.kernels:
            self._kernels()
            self._lines_and_modules()
            self._not_fused()
        self._footer()

    def calls(self, title: str, calls: Sequence[tuple[Graph, Call]]) -> None:
        """Each call with its lines and its unfused neighbours, the costliest first."""
        self._line((title, "bold"), f": {words.counted(len(calls), 'call')}")
        for graph, call in sorted(calls, key=lambda pair: -self._totals.cost(pair[1]))[:_CALLS]:
            self._line()
            self._line((call.kernel, "bold"), wrap=True)
            self._line(f"  graphs/{graph.id}/{graph.code_file}:{call.code_line}  ", _figures(call))
            self._table(
                [f"{source.share:.0%}", self._place(source), *self._context(graph, source)]
                for source in call.sources[:5]
            )
            if len(call.sources) > 5:
                self._line((f"  and {words.counted(len(call.sources) - 5, 'lesser line')}", "dim"))
            index = graph.calls.index(call)
            pairs = [pair for pair in graph.unfused if index in (pair.first, pair.second)]
            for pair in sorted(pairs, key=lambda pair: -(pair.bytes or 0))[:4]:
                self._line(("  not fused ", "dim"), self._ends(pair), f"  {pair.reason}", wrap=True)
        if len(calls) > _CALLS:
            self._line()
            self._line((f"and {len(calls) - _CALLS} more; --json lists them all", "dim"))

    def _overview(self) -> None:
        trace = self._trace
        kinds = Counter(graph.kind for graph in trace.graphs)
        facts = [words.counted(len(trace.graphs), "graph")]
        if kinds:
            cached = sum(graph.cached for graph in trace.graphs)
            parts = [f"{count} {kind}" for kind, count in kinds.items()]
            facts[0] += f" ({', '.join(parts)}{f'; {cached} cached' if cached else ''})"
        facts += [
            words.counted(sum(len(graph.calls) for graph in trace.graphs), "kernel call"),
            words.counted(len(trace.graph_breaks), "graph break"),
            words.counted(len(trace.recompiles), "recompile"),
        ]
        if trace.failures:
            facts.append(words.counted(len(trace.failures), "failed compile"))
        self._line((", ".join(facts), "bold"), wrap=True)
        if ending := words.ending(trace.exit_code):
            self._line((f"This is what had finished when {ending}.", "red"))
        if note := missing_part(trace, self._totals):
            self._line((note, "yellow"), wrap=True)

    def _findings(self) -> None:
        found = findings(self._trace, self._totals)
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

    def _kernels(self) -> None:
        totals = self._totals
        measure = (
            f"time ({words.duration(totals.time_us)} in all)" if totals.timed else "bytes moved"
        )
        self._heading(f"Kernels by {measure}")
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
        self._heading("Source lines")
        self._table(
            (
                [
                    *self._amount(total),
                    Text(self._places.place(*total.key), "cyan"),
                    f"{total.share_of('backward'):.0%} backward"
                    if total.share_of("backward")
                    else "",
                    Text(words.plain(self._places.code(*total.key)), "dim"),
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
        # That a library call does not fuse is seldom news, so other causes come first.
        groups = [group for group in self._totals.handovers if group.bytes]
        groups.sort(key=lambda group: group.example.cause == "library call")
        if groups:
            self._heading("Not fused")
        for group in groups[:_PAIRS]:
            size = words.size(group.bytes)
            where = f"  {size} through memory in {words.counted(group.count, 'place')}"
            self._line("  ", self._ends(group.example), where, f" ({group.graph.kind})")
            self._line(f"    {group.example.reason}")

    def _footer(self) -> None:
        self._line()
        phases = compile_phases(self._trace)
        if whole := sum(seconds for _, seconds in phases):
            parts = ", ".join(f"{phase} {seconds / whole:.0%}" for phase, seconds in phases[:4])
            self._line((f"Compile time {words.duration(whole * 1e6)}", "bold"), f": {parts}")
        gaps = self._trace.gaps
        for gap in gaps[:_GAPS]:
            self._line(("Not collected", "yellow"), f": {gap.part}: {gap.reason}")
        if len(gaps) > _GAPS:
            self._line(("Not collected", "yellow"), f": {len(gaps) - _GAPS} more, in the report")
        report = self._folder / REPORT
        make = f"run inductor-trace report {shlex.quote(str(self._folder))}"
        self._line(
            ("Report", "bold"), f": {report.resolve() if report.exists() else make}", wrap=True
        )

    def _amount(self, total: Total[Any]) -> list[str | Text]:
        write = words.duration if self._totals.timed else words.size
        return [f"{total.share:.0%}", write(total.cost)]

    def _place(self, source: Source | None) -> Text:
        place = self._places.place(source.file, source.line) if source else "no source line"
        return Text(words.plain(place) + ("~" if source and source.inferred else ""), "cyan")

    def _context(self, graph: Graph, source: Source) -> list[str | Text]:
        code = Text(words.plain(self._places.code(source.file, source.line)), "dim")
        return [self._totals.module_name(graph, source.module), code]

    def _ends(self, pair: Unfused) -> Text:
        return Text(" -> ").join(map(self._place, (pair.first_source, pair.second_source)))

    def _heading(self, text: str) -> None:
        self._line()
        self._line((text, "bold underline"))

    def _table(self, rows: Iterable[Sequence[str | Text]], numbers: int = 1) -> None:
        """Aligned columns, the first `numbers` of them to the right. Only the last is cut."""
        cells = [[c if isinstance(c, Text) else Text(words.plain(c)) for c in row] for row in rows]
        widths = [
            max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)
        ]
        for row in cells:
            for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
                cell.align("right" if index < numbers else "left", width)
            self._line("  ", Text("  ").join(c for c, w in zip(row, widths, strict=True) if w))

    def _line(self, *parts: str | tuple[str, str] | Text, wrap: bool = False) -> None:
        """Print text as text: rich reads no markup in a `Text`, and `plain` removes escapes."""
        text = Text()
        for part in parts:
            if isinstance(part, Text):
                text.append(part)
            else:
                content, style = (part, "") if isinstance(part, str) else part
                text.append(words.plain(content), style)
        text.rstrip()
        if not wrap:
            text.truncate(self._console.width, overflow="ellipsis")
        encoding = self._console.encoding
        text.plain = text.plain.encode(encoding, "replace").decode(encoding)
        self._console.print(text, soft_wrap=True)


def missing_part(trace: Trace, totals: Totals) -> str | None:
    """Why a trace has no kernels or no times, if it has none."""
    if not trace.compiles:
        return "Nothing was compiled: torch.compile starts only when its result is called."
    if not trace.graphs:
        return "No graph reached Inductor, so there are no kernels to show."
    if totals.timed or not totals.kernels:
        return None
    if trace.profiled:
        return "No kernel was timed: a graph's first run is left out, so run it at least twice."
    return "Kernels were not timed; add --profile (profile=True) for that."


def _figures(call: Call) -> str:
    figures = [
        None if call.time_us is None else f"{words.duration(call.time_us)} x {call.runs}",
        None if call.bytes is None else words.size(call.bytes),
        None if call.flops is None else f"{call.flops / 1e6:.3g} MFLOP",
        None if call.gb_per_s is None else f"{call.gb_per_s:.1f} GB/s",
        None if call.bound is None else f"{call.bound}-bound",
    ]
    return ", ".join(filter(None, figures))
