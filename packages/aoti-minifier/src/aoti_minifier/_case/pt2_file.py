"""What can be learnt of a `.pt2` file without torch, and without running anything in it."""

from __future__ import annotations

import hashlib
import re
import zipfile
from pathlib import Path

from .._errors import InputError
from .limits import check_archive

_GRAPH = re.compile(r"(^|/)(models/model\.json|serialized_exported_program\.json)$")


def check(path: Path) -> None:
    """Raise `InputError` unless `path` is a whole exported program. The rest here relies on it."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise InputError(f"{path} is not a .pt2 file; write one with torch.export.save")
    check_archive(path)
    with zipfile.ZipFile(path) as archive:
        _graph_name(archive, path)


def graph_json(path: Path) -> bytes:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(_graph_name(archive, path))
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from error


def _graph_name(archive: zipfile.ZipFile, path: Path) -> str:
    names = archive.namelist()
    for name in filter(_GRAPH.search, names):
        return name
    if any("data/aotinductor/" in name for name in names):
        raise InputError(
            f"{path} is a compiled package, not an exported program; pass the file that "
            "torch.export.save wrote"
        )
    raise InputError(f"{path} is not a .pt2 with an exported program; use torch.export.save")


def devices(path: Path) -> set[str]:
    found = re.findall(rb'"device": ?\{"type": ?"(\w+)"', graph_json(path))
    return {name.decode() for name in found}


def fingerprint(path: Path) -> str:
    """The same for the same program, from the checksums that the archive holds."""
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if "serialization_id" not in m.filename]
    sums = sorted((m.filename.partition("/")[2], m.CRC, m.file_size) for m in members)
    return hashlib.sha256(repr(sums).encode()).hexdigest()
