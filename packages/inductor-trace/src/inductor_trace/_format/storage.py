"""Read and write single files of a trace."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import TypeVar

import msgspec

from .._common.archives import ArchiveError, check_nesting
from .._common.files import write_atomic
from . import limits, words

T = TypeVar("T")
_CHUNK = 1 << 20


class TraceError(Exception):
    """A trace cannot be read or started. The message is one line that names the cause."""


def read(path: Path, kind: type[T]) -> T:
    try:
        _refuse_large(path)
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        refuse_deep_json(data, str(path))
        return msgspec.json.decode(data, type=kind)
    except OSError as error:
        raise TraceError(f"the trace is damaged: {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TraceError(f"the trace is damaged: {path}: {error}") from error


def refuse_deep_json(data: bytes, name: str) -> None:
    if data.count(b"[") + data.count(b"{") > limits.JSON_DEPTH:
        chunks = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        try:
            check_nesting(chunks, limits.JSON_DEPTH, name)
        except ArchiveError as error:
            raise TraceError(str(error)) from None


def _refuse_large(path: Path) -> None:
    if path.stat().st_size > limits.FILE_BYTES:
        raise TraceError(
            f"{path} is over the limit of {words.size(limits.FILE_BYTES)} for one file"
        )
    if not path.is_file():
        raise TraceError(f"the trace is damaged: {path} is not a plain file")


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        # A path or an argument that is not UTF-8 reaches Python with lone surrogates.
        return msgspec.json.encode(_without_surrogates(msgspec.to_builtins(value)))


def _without_surrogates(value: object) -> object:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {_without_surrogates(k): _without_surrogates(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return value


def printable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def write(path: Path, value: object) -> None:
    write_atomic(path, encode(value))


def read_text(path: Path) -> str | None:
    """An artifact's text with plain line ends, or None if it was not kept."""
    try:
        _refuse_large(path)
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None
