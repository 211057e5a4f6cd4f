"""How much is read of a trace, an archive or a log. docs/format.md states the same figures."""

from __future__ import annotations

from pathlib import Path

FILE_BYTES = 256 * 10**6
"""For each file that is read into memory."""
JSON_DEPTH = 100
PATH_DEPTH = 32
TAR_HEADER_BYTES = 10**5
PROCESSES_IN_A_LOG = 10_000


# These two grow with the file, so that a job of any size fits and a small file is refused quickly.
def unpacked_bytes(packed: Path) -> int:
    return 500 * 10**6 + 100 * packed.stat().st_size


def members(archive: Path) -> int:
    return 20_000 + archive.stat().st_size // 200
