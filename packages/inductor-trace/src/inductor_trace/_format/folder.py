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
from .layout import ARCHIVE, ARTIFACTS, FOLDERS, FORMAT, MANIFEST, PROCESSES, REPORT
from .liveness import PREFIX, InUse, is_in_use
from .model import Gap
from .storage import TraceError, read, write


class Options(Struct, frozen=True):
    profile: bool = False
    cprofile: bool = False
    skip: frozenset[str] = frozenset()
    save_inputs: bool = False
    memory: bool = False


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    version: str = __version__
    launch: str
    """Processes with the same value belong to one launch, and share the folder."""
    command: tuple[str, ...]
    options: Options
    exit_code: int | None = None
    starts: int = 0
    """How many `run` commands or `record` blocks of the launch have begun."""
    exits: int = 0
    """How many of them have ended."""
    nodes: dict[str, str] = {}
    """For a job on several machines: each node's rank, and a name for its launcher process."""
    processes: list[str] = []
    """The names of the files that `processes/` must have."""
    imported: bool = False
    gaps: list[Gap] = []


class _Versioned(Struct):
    format: int


def make_options(
    profile: bool, cprofile: bool, skip: Iterable[str], save_inputs: bool, memory: bool
) -> Options:
    words = [skip] if isinstance(skip, str) else skip
    names = frozenset(name.strip() for word in words for name in word.split(","))
    if unknown := sorted(names - set(ARTIFACTS)):
        raise TraceError(f"no artifact is named {unknown[0]!r}; choose from {', '.join(ARTIFACTS)}")
    return Options(profile, cprofile, names, save_inputs, memory)


@contextmanager
def claim(folder: Path, manifest: Manifest, force: bool) -> Iterator[None]:
    """Start a trace in `folder`, or join the trace that the same launch has started there.

    No other launch can replace the trace while the block runs.
    """
    try:
        # Checked before the lock file is made, so that a refused folder is left untouched.
        _refuse_other_files(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with folder_lock(folder):
            if (stored := _stored(folder)) and _is_same_launch(stored, manifest):
                stored.starts += manifest.starts
                stored.nodes |= manifest.nodes
                manifest = stored
            elif (folder / MANIFEST).exists():
                _refuse_replacing(folder, force)
                _clear(folder)
            write(folder / MANIFEST, manifest)
            in_use = InUse(folder)
    except OSError as error:
        raise TraceError(f"cannot write to {folder}: {error.strerror or error}") from error
    try:
        yield
    finally:
        in_use.release()


def _is_same_launch(stored: Manifest, new: Manifest) -> bool:
    """Two jobs can have one name. The second finds another launcher in the place of its own."""
    return stored.launch == new.launch and all(
        node not in stored.nodes or launcher in stored.nodes.values()
        for node, launcher in new.nodes.items()
    )


def is_running(folder: Path, launch: str) -> bool:
    """Whether `launch` still writes to `folder`."""
    if not (folder / MANIFEST).exists():
        return False
    with folder_lock(folder):
        stored = _stored(folder)
        return stored is not None and stored.launch == launch and is_in_use(folder)


@contextmanager
def staged(folder: Path, manifest: Manifest, force: bool) -> Iterator[Path]:
    """Yield a place to build a trace in, which replaces the one in `folder` on success."""
    stage, is_new = folder / f".tmp-{uuid.uuid4().hex[:12]}", not folder.exists()
    try:
        _refuse_other_files(folder)
        if (folder / MANIFEST).exists():
            with folder_lock(folder):
                _refuse_replacing(folder, force)
        stage.mkdir(parents=True)
        yield stage
        manifest.launch = stage.name
        manifest.processes = sorted(file.stem for file in (stage / PROCESSES).glob("*.json"))
        with claim(folder, manifest, force):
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
    if is_in_use(folder):
        raise TraceError(
            f"{folder} is in use by a run that has not ended; wait for it, or choose another folder"
        )
    if not force:
        raise TraceError(f"{folder} already holds a trace; replace it with --force (force=True)")


def _refuse_other_files(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise TraceError(f"{folder} is a file, not a folder")
    names = {path.name for path in folder.iterdir() if not path.name.startswith((".tmp-", PREFIX))}
    if MANIFEST not in names and names - {LOCK_NAME}:
        raise TraceError(f"{folder} holds other files and no trace; choose a new or empty folder")


def _stored(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except TraceError:
        return None


def _clear(folder: Path) -> None:
    """Remove a trace, and keep whatever the user has put beside it."""
    for name in (REPORT, ARCHIVE):
        (folder / name).unlink(missing_ok=True)
    for name in FOLDERS:
        if (folder / name).exists():
            shutil.rmtree(folder / name)


def list_process(folder: Path, name: str) -> None:
    """Call it while holding the folder's lock."""
    manifest = read_manifest(folder)
    manifest.processes.append(name)
    write(folder / MANIFEST, manifest)


def record_exit(folder: Path, exit_code: int | None, gap: Gap | None = None) -> int:
    """Store the exit code, unless a rank has failed before. Return how many ranks have ended."""
    with folder_lock(folder):
        manifest = read_manifest(folder)
        if exit_code is not None:
            manifest.exit_code = manifest.exit_code or exit_code
        if gap and gap not in manifest.gaps:
            manifest.gaps.append(gap)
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
