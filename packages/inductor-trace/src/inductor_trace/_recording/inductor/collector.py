"""Collect the data of one graph while Inductor compiles it."""

from __future__ import annotations

import bisect
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import fx

from ..._common.text import error_line
from ..._format.folder import Options
from ..._format.gaps import Missing
from ..._format.graph_files import Cost, GraphData
from ..._format.layout import CPP_CODE, PYTHON_CODE
from ..._format.model import (
    Autotuning,
    Call,
    Frame,
    Gap,
    Graph,
    GraphKind,
    Origin,
    Source,
    Step,
    Unfused,
)
from ..._parsing import settings, source_lines
from ..._parsing.kernel_calls import kernel_at
from ..timing.cpp_ranges import RANGE_PREFIX, add_cpp_ranges
from . import markers
from .costs import Sizes
from .origins import NodeTable
from .schedule import Schedule, Stage, UnfusedPair, Weights, Work, operators


class Collector:
    def __init__(self, gm: fx.GraphModule, kind: GraphKind, aot: bool, options: Options) -> None:
        self.gm = gm
        self.texts: dict[str, str] = {}
        self.gaps: list[Gap] = []
        self.lowered: dict[fx.Node, Any] = {}
        self.refusals: dict[tuple[str, str], str] = {}
        self.autotuning: list[tuple[Autotuning, fx.Node | None]] = []
        self.failed_node: fx.Node | None = None
        self.generating = False
        """True while this graph's code is generated, but not that of an autotuning candidate."""
        self._kind, self._aot, self._options = kind, aot, options
        self._settings = settings.from_script(torch._inductor.config.codegen_config())
        self._sizes = Sizes(gm, tensors_only=aot)
        self._works: list[Work] = []
        self._stages: list[Stage] = []
        self._unfused: list[UnfusedPair] = []
        self._sites: dict[int, markers.Site] = {}
        self._code: tuple[Any, Any] | None = None
        self._code_lines = 0
        self._range_prefix: str | None = None

    @contextmanager
    def guard(self, part: str) -> Iterator[None]:
        """Turn an error into a gap of this graph, which a later cache hit reports as well."""
        try:
            yield
        except Exception as error:
            if (gap := Gap(part, error_line(error))) not in self.gaps:
                self.gaps.append(gap)

    def begin_code(self) -> None:
        """On a GPU, AOTInductor can generate a graph's code twice. The last time counts."""
        self._works, self._stages, self._unfused = [], [], []
        for name in ("ir_pre_fusion.txt", "ir_post_fusion.txt"):
            self.texts.pop(name, None)

    def mark(self, work: Work, wrapper: Any) -> None:
        wrapper.make_comment(markers.marker(wrapper.comment, len(self._works)))
        self._works.append(work)

    def read_scheduler(self, scheduler: Any, graph: Any) -> None:
        works = [w for w in self._works if w.leaves and w.leaves[0].scheduler is scheduler]
        schedule = Schedule(scheduler, graph, works, self.lowered, self._sizes)
        self._stages += schedule.stages
        self._unfused += schedule.unfused_pairs(self.refusals)

    def end_code(self, wrapper: Any, kernels: Any, cpp: bool) -> None:
        """Take the markers out of the generated code, in place."""
        lines, starts, removed = markers.strip_markers(wrapper.value)
        wrapper.value = "\n".join(lines)
        wrapper.line_map = [(n - bisect.bisect_left(removed, n), at) for n, at in wrapper.line_map]
        self._code, self._code_lines = (wrapper, kernels), len(lines)
        names = {number: work.names for number, work in enumerate(self._works)}
        self._sites = markers.find_sites(lines, starts, names)
        if cpp and self._options.profile:
            # A package does not say which graph it holds, so its ranges must.
            prefix = f"{RANGE_PREFIX}{uuid.uuid4().hex[:8] if self._aot else 'jit'}:"
            ranges = {site.line: f"{prefix}{n}" for n, site in enumerate(self._sites.values())}
            add_cpp_ranges(lines, ranges)
            wrapper.value, self._range_prefix = "\n".join(lines), prefix

    def data(self, failed: bool) -> GraphData:
        table = NodeTable(self.gm)
        code_file, offset = self._keep_code()
        sites = {self._works[number]: site for number, site in self._sites.items()}
        index = {work: number for number, work in enumerate(sites)}
        self._note_gaps(sites, failed)
        position = {stage: number for number, stage in enumerate(self._stages)}
        nodes, origins = table.export()

        def top(weights: Weights) -> Source | None:
            return next(iter(_sources(weights, table)), None)

        graph = Graph(
            kind=self._kind,
            aot=self._aot,
            failed=failed,
            code_file=code_file,
            settings=self._settings,
            calls=tuple(self._call(work, site, offset, table) for work, site in sites.items()),
            unfused=tuple(
                Unfused(
                    first=index[pair.first],
                    second=index[pair.second],
                    first_source=top(pair.first_weights),
                    second_source=top(pair.second_weights),
                    cause=pair.cause,
                    reason=pair.reason,
                    logged=pair.logged,
                    bytes=pair.bytes,
                )
                for pair in self._unfused
                if pair.first in index and pair.second in index
            ),
            autotuning=tuple(
                replace(item, source=top({node: 1.0}) if node else None)
                for item, node in self.autotuning
            ),
            steps=tuple(
                Step(
                    name=stage.name,
                    kind=stage.kind,
                    call=index.get(stage.work) if stage.work else None,
                    ops=operators(stage.weights),
                    value=stage.value,
                    inputs=tuple(position[other] for other in stage.inputs),
                    source=top(stage.weights),
                )
                for stage in self._stages
            ),
            nodes=nodes,
            origins=origins,
        )
        python = self._sizes.python
        costs = [Cost(python(work.bytes), python(work.flops)) for work in sites]
        return GraphData(
            graph, self.texts, self.gaps, costs, self._sizes.symbols, self._range_prefix
        )

    def blame(self, error: BaseException, data: GraphData) -> Frame | None:
        """The user's line of the node that could not be lowered, or of the kernel g++ refused."""
        if self.failed_node and (origin := NodeTable(self.gm).origin(self.failed_node)):
            return origin.stack[-1]
        refused = re.search(r"^(.+\.cpp):(\d+):\d+: (?:fatal )?error", str(error), re.MULTILINE)
        if refused is None or not Path(refused[1]).is_file():
            return None
        source = Path(refused[1]).read_text(errors="replace").split("\n")
        code = data.texts.get(data.graph.code_file, "")
        kernel = kernel_at(source, int(refused[2]), code)
        calls = (call for call in data.graph.calls if call.kernel == kernel and call.sources)
        return next((Frame(c.sources[0].file, c.sources[0].line, "") for c in calls), None)

    def _keep_code(self) -> tuple[str, int]:
        """The code's file name, and how many lines Inductor has put before it since."""
        name = CPP_CODE if self._aot else PYTHON_CODE
        if self._code is None:
            return name, 0
        wrapper, kernels = self._code
        self.texts[name] = wrapper.value + (f"\n{kernels.value}" if self._aot else "")
        return name, wrapper.value.count("\n") + 1 - self._code_lines

    def _note_gaps(self, found: Mapping[Work, object], failed: bool) -> None:
        if self._code is None:
            if not failed:
                reason = "its code was generated in another process, or as an FX graph"
                self.gaps.append(Gap(Missing.CALLS.part(), reason))
        elif lost := [work for work in self._works if work not in found]:
            names = {work.names[0] if work.names else work.leaves[0].get_name() for work in lost}
            reason = f"not found in the generated code: {', '.join(sorted(names)[:5])}"
            self.gaps.append(Gap(Missing.SOME_CALLS.part(len(lost)), reason))

    def _call(self, work: Work, site: markers.Site, offset: int, table: NodeTable) -> Call:
        modules: dict[str, float] = {}
        for origin, share in _origin_shares(work.weights, table):
            modules[origin.module or ""] = modules.get(origin.module or "", 0.0) + share
        return Call(
            kernel=site.kernel,
            kind=work.kind,
            device=work.device,
            code_line=site.line + offset,
            sources=_sources(work.weights, table),
            modules={path: round(share, 6) for path, share in modules.items()},
            nodes=tuple(map(table.name, work.weights)),
            bytes=self._sizes.value(work.bytes),
            flops=self._sizes.value(work.flops),
        )


def graph_kind(arguments: Mapping[str, Any]) -> GraphKind:
    """`arguments` are those that Inductor's inner compile was given."""
    if arguments.get("is_backward"):
        return "backward"
    return "inference" if arguments.get("is_inference") else "forward"


def _origin_shares(weights: Weights, table: NodeTable) -> list[tuple[Origin, float]]:
    parts = [(o, w * share) for node, w in weights.items() if w for o, share in table.shares(node)]
    total = sum(weight for _, weight in parts)
    return [(origin, weight / total) for origin, weight in parts]


def _sources(weights: Weights, table: NodeTable) -> tuple[Source, ...]:
    return source_lines.sources(_origin_shares(weights, table))
