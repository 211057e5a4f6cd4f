"""What can be learnt of a `.pt2` file without torch, and without running anything in it."""

from __future__ import annotations

import hashlib
import re
import zipfile
import zlib
from pathlib import Path

from .._errors import InputError

_GRAPH = re.compile(r"(^|/)(models/model\.json|serialized_exported_program\.json)$")


def graph_text(path: Path) -> str:
    """The JSON of the exported program in `path`. Raises if the file is something else."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            for name in filter(_GRAPH.search, names):
                return archive.read(name).decode()
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError):
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                raise InputError(f"{path} is cut off or damaged; save or copy it again") from None
        raise InputError(f"{path} is not a .pt2 file; write one with torch.export.save") from None
    if any("data/aotinductor/" in name for name in names):
        raise InputError(
            f"{path} is a compiled package, not an exported program; pass the file that "
            "torch.export.save wrote"
        )
    raise InputError(f"{path} is not a .pt2 with an exported program; use torch.export.save")


def devices(path: Path) -> set[str]:
    return set(re.findall(r'"device": ?\{"type": ?"(\w+)"', graph_text(path)))


def fingerprint(path: Path) -> str:
    """The same for the same program, from the checksums that the archive holds."""
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if "serialization_id" not in m.filename]
    sums = sorted((m.filename.partition("/")[2], m.CRC, m.file_size) for m in members)
    return hashlib.sha256(repr(sums).encode()).hexdigest()
