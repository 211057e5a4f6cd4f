"""Check a zip file or JSON text from elsewhere, in little memory, before anything loads it."""

from __future__ import annotations

import io
import itertools
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

_CHUNK = 1 << 20
_DIRECTORY_ENTRY, _MEMBER_HEADER = b"PK\x01\x02", b"PK\x03\x04"
# An entry of a zip's directory has 46 bytes, and then the member's name.
_DIRECTORY_BYTES_PER_MEMBER = 256
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_STRUCTURE = bytes(set(range(256)) - {*_STEPS, ord('"')})


class ArchiveError(Exception):
    """A file is damaged or over a limit. The message is one line that starts with its name."""


def check_zip(
    path: Path,
    *,
    max_bytes: int,
    max_members: int,
    max_json_bytes: int | None = None,
    max_json_depth: int | None = None,
    from_torch: bool = False,
) -> None:
    """Raise `ArchiveError` unless the zip is within the limits and every checksum holds.

    The sizes are judged from the zip's directory, before anything is unpacked. Then each member is
    read once, a megabyte at a time. The JSON limits are for each member named `*.json`.

    `from_torch` is for files that torch wrote and will load. It unpacks zips that lie inside, so
    their members count too. And it can be told to write no checksums at all, which is accepted.
    """
    with _ZipReader(io.FileIO(str(path)), str(path), max_members) as file:
        try:
            archive = zipfile.ZipFile(file)
            file.reading_directory = False
            members = archive.infolist()
            too_large = f"{path} unpacks to more than the limit of {size(max_bytes)}"
            total, count = sum(member.file_size for member in members), len(members)
            if total > max_bytes:
                raise ArchiveError(too_large)
            if from_torch and not any(member.CRC for member in members):
                for member in members:
                    member.CRC = None  # type: ignore[assignment]
            texts = {member for member in members if member.filename.endswith(".json")}
            for member in texts:
                if max_json_bytes is not None and member.file_size > max_json_bytes:
                    raise ArchiveError(
                        f"{path}: {member.filename!r} is over the limit of {size(max_json_bytes)}"
                    )
            for member in members:
                chunks = _content(archive, member)
                if max_json_depth is not None and member in texts:
                    check_nesting(chunks, max_json_depth, f"{path}: {member.filename!r}")
                for _ in chunks:
                    pass
                if from_torch and (inner := _inner_sizes(archive, member, max_members)):
                    total, count = total + sum(inner) - member.file_size, count + len(inner)
                    if total > max_bytes:
                        raise ArchiveError(too_large)
                    if count > max_members:
                        raise _too_many(str(path), max_members)
        # RuntimeError is for a password or an unknown feature, and the last two for a bad offset.
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,
            ValueError,
            OSError,
        ) as error:
            raise ArchiveError(f"{path} is cut off or damaged: {error}") from error


def check_nesting(chunks: Iterable[bytes], max_depth: int, name: str) -> None:
    """Raise `ArchiveError` if the JSON in `chunks` nests deeper. Its syntax is not checked."""
    depth, in_string, escape = 0, False, b""
    for chunk in chunks:
        text = (escape + chunk).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).split(b'"')
        brackets = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        depths = list(itertools.accumulate(map(_STEPS.__getitem__, brackets), initial=depth))
        if max(depths) > max_depth:
            raise ArchiveError(f"{name} is nested deeper than the limit of {max_depth} levels")
        depth = depths[-1]


def size(limit: float) -> str:
    """A limit in bytes, as messages write it."""
    return f"{limit / 1e9:.4g} GB" if limit >= 1e9 else f"{limit / 1e6:.4g} MB"


def _content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    # For the other methods, zipfile unpacks each block whole, however large it becomes.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ArchiveError(
            f"{archive.filename}: {member.filename!r} is compressed by a method other than deflate"
        )
    length = 0
    with archive.open(member) as content:
        for chunk in iter(partial(content.read, _CHUNK), b""):
            length += len(chunk)
            yield chunk
    if length != member.file_size:
        raise zipfile.BadZipFile(f"{member.filename!r} is shorter than the directory says")


def _inner_sizes(archive: zipfile.ZipFile, member: zipfile.ZipInfo, max_members: int) -> list[int]:
    """The sizes in a member that is a zip itself. The outer checksum covers its content."""
    with _ZipReader(archive.open(member), str(archive.filename), max_members) as file:
        if file.peek(len(_MEMBER_HEADER)).startswith(_MEMBER_HEADER):
            with suppress(zipfile.BadZipFile):  # a tensor may start with any bytes
                return [inner.file_size for inner in zipfile.ZipFile(file).infolist()]
    return []


def _too_many(name: str, max_members: int) -> ArchiveError:
    return ArchiveError(f"{name} has more than the limit of {max_members:,} members")


class _ZipReader(io.BufferedReader):
    """Counts the members before `ZipFile` makes an object for each, which it does on opening."""

    def __init__(self, raw: Any, name: str, max_members: int) -> None:
        super().__init__(raw)
        self._name, self._max_members = name, max_members
        self.reading_directory = True

    def read(self, count: int | None = -1, /) -> bytes:
        if not self.reading_directory or count is None or count < 0:
            return super().read(count)
        if count <= _CHUNK + self._max_members * _DIRECTORY_BYTES_PER_MEMBER:
            data = super().read(count)
            is_directory = data.startswith(_DIRECTORY_ENTRY)
            if not is_directory or data.count(_DIRECTORY_ENTRY) <= self._max_members:
                return data
        raise _too_many(self._name, self._max_members)
