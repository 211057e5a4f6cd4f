"""A trace as one `.tar.gz` file."""

from __future__ import annotations

import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from .._common.files import replacing
from . import layout
from .folder import read_manifest
from .storage import TraceError

_TOP = "trace"
# Unpacking stops before it fills the disk.
_FREE_BYTES_KEPT = 10**8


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
        if not tarfile.is_tarfile(archive):
            hint = "; `inductor-trace import` reads logs" if ".log" in archive.name else ""
            raise TraceError(f"{archive} is neither a trace folder nor an archive of one{hint}")
        with tarfile.open(archive) as tar:
            for member in tar:
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts or {"\\", ":"} & set(member.name):
                    raise TraceError(f"{archive} has a file outside its folder: {member.name!r}")
                if not member.isfile() or (content := tar.extractfile(member)) is None:
                    continue
                if member.size > shutil.disk_usage(folder).free - _FREE_BYTES_KEPT:
                    raise TraceError(f"{archive} is too large to unpack in {folder.parent}")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(content, file)
            # Only at its very end does gzip notice that the file is cut off or altered.
            while tar.fileobj and tar.fileobj.read(1 << 20):
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise TraceError(f"{archive} is damaged or cannot be read: {error}") from error
