"""The limits and checksums that a case's files must pass before anything loads them."""

from __future__ import annotations

from pathlib import Path

from .._common.archives import ArchiveError, check_nesting, check_zip, size
from .._errors import InputError

MAX_BYTES, MAX_MEMBERS, MAX_DEPTH = 2 * 10**12, 500_000, 200
MAX_GRAPH_BYTES, MAX_TEXT_BYTES = 10**9, 250 * 10**6
# Torch compresses nothing, and weights hardly shrink if a user zips them again.
MAX_EXPANSION, FREE_BYTES = 20, 250 * 10**6
_CHUNK = 1 << 20


def check_archive(path: Path) -> None:
    """Raise `InputError` unless a `.pt2` or a saved tensor is whole and within the limits."""
    try:
        check_zip(
            path,
            max_bytes=min(MAX_BYTES, FREE_BYTES + MAX_EXPANSION * path.stat().st_size),
            max_members=MAX_MEMBERS,
            max_json_bytes=MAX_GRAPH_BYTES,
            max_json_depth=MAX_DEPTH,
            from_torch=True,
        )
    except ArchiveError as error:
        raise InputError(str(error)) from error


def read_limited(path: Path) -> bytes:
    """The content of a launcher or of one of a folder's JSON files."""
    content = bytearray()
    with path.open("rb") as file:
        # A pipe or a device has no size to ask for.
        while max(path.stat().st_size, len(content)) <= MAX_TEXT_BYTES:
            if not (chunk := file.read(_CHUNK)):
                return bytes(content)
            content += chunk
    raise InputError(f"{path} is over the limit of {size(MAX_TEXT_BYTES)}")


def read_json(path: Path) -> bytes:
    content = read_limited(path).removeprefix(b"\xef\xbb\xbf")
    chunks = (content[start : start + _CHUNK] for start in range(0, len(content), _CHUNK))
    try:
        check_nesting(chunks, MAX_DEPTH, str(path))
    except ArchiveError as error:
        raise InputError(str(error)) from error
    return content
