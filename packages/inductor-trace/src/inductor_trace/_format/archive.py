"""A trace as one `.tar.gz` file."""

from __future__ import annotations

import lzma
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from .._common.files import replacing
from . import layout, limits, words
from .folder import read_manifest
from .storage import TraceError

_TOP = "trace"
# Unpacking stops before it fills the disk.
_FREE_BYTES_KEPT = 10**8
_REMEDY = "if you trust it, unpack it with tar and give the folder"


def pack(folder: Path, archive: Path) -> str:
    """Write the trace's own files, and return a sentence on what of the user's they hold."""
    read_manifest(folder)
    files = [folder / layout.MANIFEST, folder / layout.REPORT]
    files += [file for name in layout.FOLDERS for file in sorted((folder / name).rglob("*"))]
    try:
        with (
            replacing(archive) as temporary,
            tarfile.open(temporary, "w:gz", compresslevel=6) as tar,
        ):
            for file in files:
                name = file.relative_to(folder).as_posix()
                if file.is_file() and not file.is_symlink() and "/." not in name:
                    tar.add(file, f"{_TOP}/{name}", filter=_anonymous)
    except OSError as error:
        raise TraceError(f"cannot write {archive}: {error.strerror or error}") from error
    has_inputs = any(file.name == layout.INPUTS_FILE for file in files)
    tensors = ", and real input tensors and weights" if has_inputs else ""
    return f"{archive} holds source code of the traced program{tensors}"


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


@contextmanager
def opened(path: Path) -> Iterator[Path]:
    """Yield the trace's folder: `path` itself, or a temporary copy of an archive's content."""
    if not path.is_file():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="inductor-trace-") as temporary:
        _unpack(path, Path(temporary))
        # Also found in an archive that someone has made of the folder by hand.
        found = min(
            Path(temporary).rglob(layout.MANIFEST), key=lambda f: len(f.parts), default=None
        )
        if found is None:
            raise TraceError(f"{path} holds no trace: it has no {layout.MANIFEST}")
        try:
            yield found.parent
        except TraceError as error:
            raise TraceError(str(error).replace(str(found.parent), str(path))) from error


def _unpack(archive: Path, folder: Path) -> None:
    """Plain files only, and none outside `folder`."""
    try:
        # Writing files is the slow part, so the whole archive is judged before any is written.
        with _open_tar(archive) as tar:
            for _ in _members(tar, archive):
                pass
        with _open_tar(archive) as tar:
            for member in _members(tar, archive):
                if not member.isfile() or (content := tar.extractfile(member)) is None:
                    continue
                if member.size > shutil.disk_usage(folder).free - _FREE_BYTES_KEPT:
                    raise TraceError(f"{archive} is too large to unpack in {folder.parent}")
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / member.name).open("wb") as file:
                    shutil.copyfileobj(content, file)
    # ValueError and RecursionError come from headers that tarfile cannot follow.
    except (
        tarfile.TarError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        OSError,
        ValueError,
        RecursionError,
    ) as error:
        raise TraceError(f"{archive} is damaged or cannot be read: {error}") from error


def _open_tar(archive: Path) -> tarfile.TarFile:
    try:
        return _Tar.open(archive)
    except tarfile.ReadError:
        hint = "; `inductor-trace import` reads logs" if ".log" in archive.name else ""
        raise TraceError(
            f"{archive} is neither a trace folder nor an archive of one{hint}"
        ) from None


def _members(tar: tarfile.TarFile, archive: Path) -> Iterator[tarfile.TarInfo]:
    """Each is judged by its header, before its content is read."""
    most_bytes, most_members = limits.unpacked_bytes(archive), limits.members(archive)
    too_large = TraceError(
        f"{archive} unpacks to more than its limit of {words.size(most_bytes)}; {_REMEDY}"
    )
    content = 0
    for count, member in enumerate(iter(tar.next, None), 1):
        name = PurePosixPath(member.name)
        if name.is_absolute() or ".." in name.parts or {"\\", ":"} & set(member.name):
            raise TraceError(f"{archive} has a file outside its folder: {member.name!r}")
        if len(name.parts) > limits.PATH_DEPTH:
            raise TraceError(f"{archive} nests folders over the limit of {limits.PATH_DEPTH} deep")
        if count > most_members:
            raise TraceError(
                f"{archive} has more than its limit of {most_members:,} members; {_REMEDY}"
            )
        if member.size > limits.FILE_BYTES and name.name != layout.INPUTS_FILE:
            raise TraceError(
                f"{archive}: {member.name!r} is over the limit of "
                f"{words.size(limits.FILE_BYTES)} for one file"
            )
        # A sparse file is larger than its place in the archive.
        content += abs(member.size)
        if max(content, tar.offset) > most_bytes:
            raise too_large
        yield member
    # Only at its very end does gzip notice that the file is cut off or altered.
    while tar.fileobj and (rest := tar.fileobj.read(1 << 20)):
        if rest.count(0) != len(rest):
            raise tarfile.TarError("a header fails its checksum")
        if tar.fileobj.tell() > most_bytes:
            raise too_large


class _Tar(tarfile.TarFile):
    """tarfile would read a header of any size into memory, and keep every header."""

    def next(self) -> tarfile.TarInfo | None:
        file = self.fileobj
        self.fileobj = _HeaderReader(file)  # type: ignore[assignment]
        try:
            member = super().next()
        finally:
            self.fileobj = file
        self.members: list[tarfile.TarInfo] = []
        self.pax_headers = {}
        return member


class _HeaderReader:
    def __init__(self, file: Any) -> None:
        self._file, self._left = file, limits.TAR_HEADER_BYTES
        self.seek, self.tell = file.seek, file.tell

    def read(self, count: int) -> Any:
        self._left -= count
        if count < 0 or self._left < 0:
            limit = words.size(limits.TAR_HEADER_BYTES)
            raise tarfile.TarError(f"a header is over the limit of {limit}")
        return self._file.read(count)
