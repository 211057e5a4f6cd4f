"""The records of one compile, as they arrive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from .._common.files import write_atomic
from .._format import layout
from .._format.gaps import Missing, in_graph
from .._format.graph_files import GraphData, artifact_files
from .._format.model import Gap, GraphKind
from .._format.writer import Writer
from .._parsing import printed_graph, records
from .._parsing.compiles import Context
from .._parsing.printed_graph import Statement
from . import code, graphs
from .extra_records import ExtraRecords
from .graphs import Texts
from .reader import loose_json


class CompileLog:
    def __init__(
        self, context: Context, writer: Writer, quote: Callable[[Iterable[Statement]], None]
    ) -> None:
        """`quote` is given the statements that quote the user's source."""
        self.context, self._writer, self._quote = context, writer, quote
        self._folder = writer.compile_folder(context.compile.id)
        self.extra = ExtraRecords(self._folder / layout.RECORDS)
        self.clock = context.clock()
        self.started = False
        self._pre_grad: dict[str, Statement] = {}
        self._aot_graphs: dict[str, str] = {}
        self._texts = Texts()
        self._kinds: Counter[GraphKind] = Counter()
        self._last_loaded: int | None = None

    def add_payload(self, kind: str, text: str) -> None:
        if file := records.GRAPH_FILES.get(kind):
            if self._texts.is_past(file):
                self._write_graph()
            self._texts.files[file] = text
            return
        if kind == records.AOT_KERNEL_CODE and layout.CPP_CODE in self._texts.files:
            self._texts.files[layout.CPP_CODE] += "\n" + text
            return
        if kind == records.GUARDS:
            write_atomic(self._folder / layout.GUARDS_FILE, text)
            return
        self.extra.add_payload(kind, text)
        if kind in records.CACHE_BYPASSES:
            self.context.cache_bypassed(loose_json(text))
        if kind in records.IS_CACHE_HIT:
            self._texts.cached = records.IS_CACHE_HIT[kind]
        elif kind == records.NODE_MAPPINGS:
            self._texts.add_maps(loose_json(text))
        elif kind == records.KERNEL_STACKS:
            self._texts.add_stacks(loose_json(text))
        elif kind in records.AOT_GRAPHS:
            self._aot_graphs[records.AOT_GRAPHS[kind]] = text
        elif kind == records.GRAPH_BREAK:
            self.context.graph_break(text)
        elif kind == records.ERROR:
            self.context.raised(text)
        elif kind == records.RECOMPILE:
            listed = loose_json(text)
            self.context.recompiled(list(map(str, listed)) if isinstance(listed, list) else text)
        elif kind == records.DYNAMO_GRAPH or (
            kind == records.PRE_GRAD_GRAPH and not self._pre_grad
        ):
            self.context.pre_grad_graph = text
            statements = [s for graph in printed_graph.parse(text) for s in graph.statements]
            self._pre_grad = {statement.name: statement for statement in statements}
            self._quote(statements)

    def add_metrics(self, metrics: Mapping[str, Any], backward: bool) -> None:
        compile = self.context.compile
        self.context.ended(metrics)
        self._writer.write_metrics(compile.id, metrics, backward)
        compile.finished = True
        self._write_graph()
        self.extra.flush()
        if backward or "backward" not in self._aot_graphs:
            self._pre_grad, self.context.pre_grad_graph = {}, None

    def close(self) -> None:
        compile = self.context.compile
        # Outside Dynamo, no record says that a compile has ended.
        compile.finished |= not self.started and self._texts.code is not None
        compile.finished &= bool(compile.failure) or not self._texts.files or bool(self._texts.code)
        compile.finished &= not self.clock.running  # The log may end inside the backward's compile.
        self._write_graph()
        self.extra.flush()
        self._writer.write_compile(compile)
        self._writer.write_timeline(compile.id, self.context.spans)

    def _write_graph(self) -> None:
        texts, self._texts = self._texts, Texts()
        if not texts.files:
            return
        compile = self.context.compile
        kind = code.graph_kind(texts.code or "") or self._next_kind()
        # AOTAutograd loads the forward, finds no backward, and then loads the forward again.
        loaded = hash(texts.code) if texts.cached and kind == "forward" else None
        if loaded is not None and loaded == self._last_loaded:
            return
        self._last_loaded = loaded
        if printed := self._aot_graphs.pop(kind, None):
            texts.files.setdefault(layout.READABLE, printed)
        self._kinds[kind] += 1
        graph, statements = graphs.assemble(texts, kind, self._pre_grad)
        graph = replace(
            graph,
            id=f"{compile.id}-{kind}" + (f".{self._kinds[kind]}" if self._kinds[kind] > 1 else ""),
            rank=compile.rank,
            compile_id=compile.id,
            failed=texts.code is None and compile.failure is not None,
        )
        self._quote(statements)
        data = GraphData(graph, texts.files)
        self._writer.write_graph(graph, artifact_files(graph, data, self.context.pre_grad_graph))
        compile.graphs.append(graph.id)
        if texts.code is None and not graph.failed:
            part = in_graph(Missing.CALLS.part(), graph.id)
            self._writer.add_gap(Gap(part, "the log lacks its code"))
        elif graph.calls and not graph.nodes:
            self._writer.add_gap(Gap(f"nodes of {graph.id}", "the log lacks its post-grad graph"))

    def _next_kind(self) -> GraphKind:
        if "forward" in self._aot_graphs:
            return "forward"
        return "backward" if "backward" in self._aot_graphs else "inference"
