"""Sort the records of one process by the compile that they belong to."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from .._common.text import counted
from .._format import layout
from .._format.model import Compile, Frame, Gap, Process
from .._format.writer import Writer
from .._parsing import records
from .._parsing.compiles import AOT_SPAN, Compiles
from .._parsing.printed_graph import Statement
from .compile_log import CompileLog
from .extra_records import ExtraRecords
from .metrics import Metrics, fill_in
from .reader import Record, kind_of, loose_json

_MOST_PENDING = 100  # Records that wait in memory for a compile.
_FRAME_ID = re.compile(r"!?\d{1,9}(/\d{1,9}){0,2}")
_FILE_NUMBER = re.compile(r'"filename": (\d{1,9})\b')


class _Frame(Struct):
    filename: int | str
    name: str
    line: int | None = None
    loc: str | None = None


class _Start(Struct):
    stack: list[_Frame]


class _Span(Struct):
    name: str
    ph: str
    ts: float
    args: dict[str, Any] | None = None


class ProcessLog:
    def __init__(
        self, folder: Path, rank: int | None, quote: Callable[[Iterable[Statement]], None]
    ) -> None:
        """`rank` is what the file's name or a prefix says; a rank in a record overrides it."""
        self._folder, self._rank, self._quote = folder, rank, quote
        self._strings: dict[int | str, str] = {}
        self._compiles = Compiles()
        self._latest: dict[str | None, CompileLog] = {}
        self._timed: CompileLog | None = None
        self._ended: Compile | None = None
        self._writer: Writer | None = None
        self._process = Process(name="", rank=0)
        self._pending: list[tuple[str, str]] = []
        self._dropped = 0
        self._extra: ExtraRecords | None = None

    @property
    def has_compiled(self) -> bool:
        return self._writer is not None

    def add(self, record: Record) -> None:
        """Raises `msgspec.DecodeError` for a record of an unexpected shape."""
        kind, metadata = kind_of(record), next(iter(record.fields.values()))
        if kind == records.STRING:
            text, number = msgspec.convert(metadata, tuple[str | None, int])
            self._strings[number] = text or "(unknown)"
            return
        if type(rank := record.fields.get("rank")) is int and 0 <= rank < 10**9:
            self._rank = rank
        frame_id = _frame_id(record.fields)
        if kind == records.SPAN:
            self._span(record.payload, frame_id)
            return
        if kind == records.TORCH_VERSION and isinstance(about := loose_json(record.payload), dict):
            self._process.torch = str(about.get("pytorch_version"))
        log = self._log_for(kind, frame_id)
        if log is None:
            self._keep_extra(kind, record)
        elif kind in (records.METRICS, records.BACKWARD_METRICS):
            metrics = msgspec.convert(metadata, Metrics)
            self._process.torch = self._process.torch or metrics.pytorch_version
            if metrics.python_version:
                self._process.python = metrics.python_version.split(" ")[0]
            if kind == records.METRICS:
                fill_in(log.context, metrics, self._ended)
                self._ended = log.context.compile
            log.add_metrics(metadata, backward=kind == records.BACKWARD_METRICS)
        elif "has_payload" in record.fields:
            log.add_payload(kind, record.payload)
        else:
            if kind == records.DYNAMO_START:
                self._start(log, msgspec.convert(metadata, _Start).stack)
            log.extra.add_header(self._with_file_names(record))

    def close(self) -> None:
        for log in self._latest.values():
            log.close()
        if self._extra:
            self._extra.flush()
        if self._writer:
            self._process.rank = self._rank or 0
            self._writer.write_process()

    def _log_for(self, kind: str, frame_id: str | None) -> CompileLog | None:
        log = self._latest.get(frame_id)
        if frame_id is None:
            is_over = log is None or log.context.compile.finished
            if is_over and (kind in records.GRAPH_FILES or kind == records.PRE_GRAD_GRAPH):
                return self._begin(None, "inductor_compile")
            return None if is_over else log
        # Ids repeat after `torch.compiler.reset()`.
        again = log is not None and (
            (kind == records.DYNAMO_START and log.started)
            or (kind == records.RECOMPILE and log.context.compile.finished)
        )
        return self._begin(frame_id, "dynamo") if log is None or again else log

    def _begin(self, frame_id: str | None, span: str) -> CompileLog:
        if earlier := self._latest.get(frame_id):
            earlier.close()
        if self._writer is None:
            self._writer = Writer(
                self._folder, self._process, self._rank, sources=False, live=False
            )
            self._extra = ExtraRecords(
                self._folder / layout.PROCESSES / f"{self._process.name}-records"
            )
            for kind, text in self._pending:
                self._extra.add_payload(kind, text)
            if self._dropped:
                part = f"{counted(self._dropped, 'record')} before the first compile"
                self._writer.add_gap(Gap(part, f"only the first {_MOST_PENDING} are kept"))
        context = self._compiles.begin(span, frame_id, None)
        context.compile.id = self._writer.prefix + context.compile.id
        context.compile.rank = self._rank or 0
        self._latest[frame_id] = log = CompileLog(context, self._writer, self._quote)
        return log

    def _start(self, log: CompileLog, stack: list[_Frame]) -> None:
        log.started = True
        frames = [
            Frame(self._strings.get(f.filename, str(f.filename)), f.line or 0, f.name)
            for f in stack
        ]
        if frames:
            log.context.started(frames)
            quoted = zip(frames, stack, strict=True)
            self._quote(Statement("", frame=frame, code=f.loc) for frame, f in quoted if f.loc)

    def _span(self, text: str, frame_id: str | None) -> None:
        span = msgspec.convert(loose_json(text), _Span)
        if span.ph not in ("B", "E") or not 0 <= span.ts < 1e18:
            return
        if frame_id is None and _FRAME_ID.fullmatch(
            named := str((span.args or {}).get("compile_id"))
        ):
            frame_id = named
        log = self._latest.get(frame_id) if frame_id else None
        if span.ph == "B" and (span.name == AOT_SPAN or (span.name == "dynamo" and frame_id)):
            log = self._begin(frame_id, span.name)
        elif log is None and self._timed and self._timed.clock.running:
            log = self._timed
        if log is None:
            return
        self._timed = log
        if log.context.compile.started is None:
            log.context.compile.started = span.ts / 1e6
        (log.clock.begin if span.ph == "B" else log.clock.end)(span.name, span.ts / 1e6)

    def _keep_extra(self, kind: str, record: Record) -> None:
        """For a record outside any compile. A process that compiles nothing leaves nothing."""
        text = record.payload or self._with_file_names(record)
        if self._extra is None:
            if len(self._pending) < _MOST_PENDING:
                self._pending.append((kind, text))
            else:
                self._dropped += 1
        elif record.payload:
            self._extra.add_payload(kind, text)
        else:
            self._extra.add_header(text)

    def _with_file_names(self, record: Record) -> str:
        def name(match: re.Match[str]) -> str:
            return f'"filename": {json.dumps(self._strings.get(int(match[1]), match[1]))}'

        return _FILE_NUMBER.sub(name, record.header.decode("utf-8", "replace"))


def _frame_id(fields: dict[str, Any]) -> str | None:
    """As torch prints it: `0/1`, or `!2/0/1` under compiled autograd."""
    autograd, *frame = map(fields.get, ("compiled_autograd_id", "frame_id", "frame_compile_id"))
    parts = [] if autograd is None else [f"!{autograd}"]
    parts += [] if frame[0] is None else [str(frame[0]), str(frame[1] or 0)]
    if parts and not _FRAME_ID.fullmatch("/".join(parts)):
        raise msgspec.ValidationError("its compile id is not made of numbers")
    return "/".join(parts) or None
