"""Split a log into records, however it was saved.

A record is a header line that ends in JSON, and a payload whose lines each start with a tab.
"""

from __future__ import annotations

import codecs
import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec

from .._format import limits, words
from .._format.storage import TraceError, refuse_deep_json
from .._parsing import records

# What torchrun, torch's own logging, srun and mpirun put before each line of a rank.
_PREFIX = re.compile(rb"(?:\[[A-Za-z_]*(\d+)\]: ?| *(\d+): |\[\d+,(\d+)\] ?<std\w+>: ?){1,3}")
_HEADER = re.compile(rb"[VDIWEC]\d{4} \d\d:\d\d:\d\d\.\d+ +(\d{1,20}) [^\]]*\] (\{.*)", re.DOTALL)
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_RECORD_LIKE = re.compile(rb'\.py:\d+\]\W{1,4}\{"')
_LOGGED = re.compile(rb"[VDIWEC]\d{4} \d\d:\d\d")
_GZIP = b"\x1f\x8b"
# The unfinished records of all ranks together may be this many times the limit for one.
_OPEN_RECORDS = 8


@dataclass
class Record:
    line: int
    rank: int | None
    """From a launcher's prefix."""
    pid: int
    header: bytes
    fields: dict[str, Any]
    payload: str = ""


@dataclass
class _Open:
    """A record whose payload is still being read."""

    record: Record
    crlf: bool
    data: bytearray = field(default_factory=bytearray)
    interruptions: list[int] = field(default_factory=list)


class Reader:
    def __init__(self, path: Path, max_bytes: int, damaged: Callable[[int, str], None]) -> None:
        """`damaged(line, what)` is called for each record that cannot be used."""
        self._path, self._max_bytes, self._damaged = path, max_bytes, damaged
        self.stray_lines = 0

    def __iter__(self) -> Iterator[Record]:
        # The lines of several ranks can alternate in one file.
        unfinished: dict[int | None, _Open] = {}
        last: _Open | None = None
        held = 0
        for number, line in enumerate(self._lines(), 1):
            rank, current = None, last
            if line[0] != 9 and b"\x1b" in line:
                line = _COLOUR.sub(b"", line) or b"\n"
            if line[0] != 9 and (prefix := _PREFIX.match(line)):
                rank = int(next(filter(None, prefix.groups()))[:9])
                # A space after the prefix is its own; a tab is the payload's.
                line, current = line[prefix.end() :] or b"\n", unfinished.get(rank)
            if line[0] == 9 and current:
                held += self._extend(current, line[1:], held)
            elif line[0] == 9 and number == 1:
                self._damaged(number, "the log starts in the middle of a record")
            elif header := _HEADER.search(line, 0, 1000):
                if rank in unfinished:
                    held -= len(unfinished[rank].data)
                    yield from self._finish(unfinished.pop(rank))
                last = None
                if record := self._start(number, rank, int(header[1]), line[header.start(2) :]):
                    if "has_payload" in record.fields:
                        last = unfinished[rank] = _Open(record, line.endswith(b"\r\n"))
                    else:
                        yield record
            elif _LOGGED.match(line) and not line.endswith(b"\n"):
                self._damaged(number, "the log ends in the middle of a record")
            elif _RECORD_LIKE.search(line, 0, 1000):
                self._damaged(number, "the start of its header is not as torch writes it")
            elif line.strip():
                self.stray_lines += 1
                if current and len(current.interruptions) < 3:
                    current.interruptions.append(len(current.data))
            elif current:
                # An editor has trimmed the tab of an empty line.
                held += self._extend(current, line, held)
        for current in unfinished.values():
            yield from self._finish(current)

    def _extend(self, current: _Open, text: bytes, held: int) -> int:
        current.data += text
        if len(current.data) > self._max_bytes:
            self._refuse(current.record.line)
        if held > _OPEN_RECORDS * self._max_bytes:
            self._refuse(current.record.line, "the ranks' unfinished records are", _OPEN_RECORDS)
        return len(text)

    def _lines(self) -> Iterator[bytes]:
        count = 0
        with ExitStack() as stack:
            try:
                _check_gzip(self._path)
                file = _decoded(stack.enter_context(self._path.open("rb")), stack)
                for count, line in enumerate(iter(partial(file, self._max_bytes + 1), b""), 1):
                    if line[0] != 9 and _joins_records(line):
                        raise TraceError(
                            f"{self._path}:{count}: its lines end in a carriage return (CR) alone; "
                            "convert it with: tr '\\r' '\\n'"
                        )
                    if len(line) > self._max_bytes:
                        self._refuse(count)
                    # Not only at the start: logs get joined.
                    yield line.removeprefix(codecs.BOM_UTF8) or b"\n"
            except EOFError:
                self._damaged(count + 1, "the compressed file ends early")
            except (zlib.error, gzip.BadGzipFile) as error:
                raise TraceError(f"{self._path}: the compressed file is damaged: {error}") from None
            except OSError as error:
                raise TraceError(f"cannot read {self._path}: {error.strerror}") from error

    def _start(self, number: int, rank: int | None, pid: int, text: bytes) -> Record | None:
        text = text.rstrip()
        refuse_deep_json(text, f"{self._path}:{number}: this record")
        try:
            fields = msgspec.json.decode(text.decode("utf-8", "replace"))
        except msgspec.DecodeError:
            fields = loose_json(text.decode("utf-8", "replace"))
        if isinstance(fields, dict) and fields:
            return Record(number, rank, pid, text, fields)
        self._damaged(number, "its header is cut off or is not JSON")
        return None

    def _finish(self, current: _Open) -> Iterator[Record]:
        record = current.record
        # Indented lines after a stray one may be the payload's rest, or stray as well.
        for end in (None, *current.interruptions):
            data = bytes(current.data[:end])
            data = data.replace(b"\r\n", b"\n") if current.crlf else data
            stripped = data.rstrip(b"\n")
            # Empty lines at the end may be the payload's own, or lie between records.
            for ends in range(min(len(data) - len(stripped), 4) + 1):
                payload = stripped + b"\n" * ends
                digest = hashlib.md5(payload, usedforsecurity=False).hexdigest()
                if digest == record.fields["has_payload"]:
                    record.payload = payload.decode("utf-8", "replace")
                    yield record
                    return
        self._damaged(record.line, f"the payload of {kind_of(record)} fails its checksum")

    def _refuse(self, line: int, what: str = "this record is", times: int = 1) -> None:
        raise TraceError(
            f"{self._path}:{line}: {what} over {times * self._max_bytes / 1e6:g} MB; "
            "if it is a real one, raise --max-record-mb"
        )


def kind_of(record: Record) -> str:
    kind, metadata = next(iter(record.fields.items()))
    return records.name_of(kind, lambda: metadata)[:100]


def loose_json(text: str) -> Any:
    """Python's own dialect, which torch writes, has NaN and lone surrogates. None if not JSON."""
    try:
        refuse_deep_json(text.encode(), "a payload")
        return json.loads(text)
    except (ValueError, TraceError):
        return None


def _joins_records(line: bytes) -> bool:
    """Whether a header is followed by CR and more of the log. A progress bar's CR comes before."""
    first = _RECORD_LIKE.search(line) if b"\r" in line else None
    if first is None or (end := line.find(b"\r", first.end())) < 0:
        return False
    return line.startswith(b"\t", end + 1) or bool(_RECORD_LIKE.search(line, end))


def _check_gzip(path: Path) -> None:
    """Unpack it once, to know its size and its checksum before any record is used."""
    if not path.is_file():  # A pipe can be read only once.
        return
    # What came before a cut-off end is still of use.
    with path.open("rb") as raw, suppress(EOFError):
        if raw.peek(2)[:2] != _GZIP:
            return
        most = limits.unpacked_bytes(path)
        with gzip.GzipFile(fileobj=raw) as file:
            while file.read(1 << 20):
                if file.tell() > most:
                    raise TraceError(
                        f"{path} unpacks to more than its limit of {words.size(most)}; "
                        "if you trust it, unpack it with gunzip"
                    )


def _decoded(raw: io.BufferedReader, stack: ExitStack) -> Callable[[int], bytes]:
    """What reads one line as UTF-8, of at most about the given size."""
    file: IO[bytes] = raw
    start = raw.peek(2)[:2]
    if start == _GZIP:
        file = unpacked = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=raw)))
        start = unpacked.peek(2)[:2]
    if start not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return file.readline
    text = stack.enter_context(io.TextIOWrapper(file, "utf-16", "replace", newline="\n"))
    return lambda size: text.readline(size).encode()
