"""A trace folder's manifest, and who may write to the folder."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from .._common._version import __version__
from .._common.files import LOCK_NAME, folder_lock
from .layout import ARCHIVE, ARTIFACTS, FOLDERS, FORMAT, MANIFEST, REPORT
from .model import Gap
from .storage import TraceError, read, write


class Options(Struct, frozen=True):
    profile: bool = False
    cprofile: bool = False
    skip: frozenset[str] = frozenset()
    save_inputs: bool = False


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    version: str = __version__
    launch: str
    """Processes with the same value belong to one launch, and share the folder."""
    command: tuple[str, ...]
    options: Options
    exit_code: int | None = None
    exits: int = 0
    """How many `run` commands of the launch have ended."""
    imported: bool = False
    gaps: list[Gap] = []


class _Versioned(Struct):
    format: int


def make_options(profile: bool, cprofile: bool, skip: Iterable[str], save_inputs: bool) -> Options:
    words = [skip] if isinstance(skip, str) else skip
    names = frozenset(name.strip() for word in words for name in word.split(","))
    if unknown := sorted(names - set(ARTIFACTS)):
        raise TraceError(f"no artifact is named {unknown[0]!r}; choose from {', '.join(ARTIFACTS)}")
    return Options(profile, cprofile, names, save_inputs)


def claim(folder: Path, manifest: Manifest, force: bool) -> None:
    """Start a trace in `folder`, or join the trace that the same launch has started there."""
    try:
        # Checked before the lock file is made, so that a refused folder is left untouched.
        _refuse_other_files(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with folder_lock(folder):
            if (folder / MANIFEST).exists():
                if _launch_of(folder) == manifest.launch:
                    return
                _refuse_replacing(folder, force)
                _clear(folder)
            write(folder / MANIFEST, manifest)
    except OSError as error:
        raise TraceError(f"cannot write to {folder}: {error.strerror or error}") from error


@contextmanager
def staged(folder: Path, manifest: Manifest, force: bool) -> Iterator[Path]:
    """Yield a place to build a trace in, which replaces the one in `folder` on success."""
    stage, is_new = folder / f".tmp-{uuid.uuid4().hex[:12]}", not folder.exists()
    try:
        _refuse_other_files(folder)
        _refuse_replacing(folder, force)
        stage.mkdir(parents=True)
        yield stage
        manifest.launch = stage.name
        claim(folder, manifest, force)
        for name in FOLDERS:
            if (stage / name).exists():
                (stage / name).rename(folder / name)
    except OSError as error:
        raise TraceError(f"cannot write to {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def _refuse_replacing(folder: Path, force: bool) -> None:
    if not force and (folder / MANIFEST).exists():
        raise TraceError(f"{folder} already holds a trace; replace it with --force (force=True)")


def _refuse_other_files(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise TraceError(f"{folder} is a file, not a folder")
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".tmp-")}
    if MANIFEST not in names and names - {LOCK_NAME}:
        raise TraceError(f"{folder} holds other files and no trace; choose a new or empty folder")


def _launch_of(folder: Path) -> str | None:
    try:
        return read_manifest(folder).launch
    except TraceError:
        return None


def _clear(folder: Path) -> None:
    """Remove a trace, and keep whatever the user has put beside it."""
    for name in (REPORT, ARCHIVE):
        (folder / name).unlink(missing_ok=True)
    for name in FOLDERS:
        if (folder / name).exists():
            shutil.rmtree(folder / name)


def record_exit(folder: Path, exit_code: int) -> int:
    """Store the exit code, unless a rank has failed before. Return how many ranks have ended."""
    with folder_lock(folder):
        manifest = read_manifest(folder)
        manifest.exit_code = manifest.exit_code or exit_code
        manifest.exits += 1
        write(folder / MANIFEST, manifest)
    return manifest.exits


def read_manifest(folder: Path) -> Manifest:
    if not folder.exists():
        raise TraceError(f"{folder} does not exist")
    if not (folder / MANIFEST).is_file():
        raise TraceError(f"{folder} is not a trace folder: it has no {MANIFEST}")
    found = read(folder / MANIFEST, _Versioned).format
    if found > FORMAT:
        raise TraceError(
            f"{folder} has format {found}, and this inductor-trace reads up to {FORMAT}; upgrade it"
        )
    return read(folder / MANIFEST, Manifest)
