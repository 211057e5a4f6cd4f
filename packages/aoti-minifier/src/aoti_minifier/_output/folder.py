"""Writes cases into folders, so that a reader always finds a repro that runs."""

from __future__ import annotations

import itertools
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import Timeout

from .._case.failure import Failure
from .._case.files import link_or_copy
from .._case.formats import CASE_FILE, RESULT_FILE, Result, Saved
from .._case.limits import read_json
from .._case.script import DATA, HARNESS, harness_source, repro_source
from .._case.watching import REPRO_ONLY
from .._common.files import LOCK_NAME, folder_lock, replacing, write_atomic
from .._errors import InputError

REPRO, PROGRAM, ISSUE, OTHERS = "repro.py", "minified.pt2", "issue.md", "others"
ORIGINAL, WORKAROUNDS = "original.pt2", "workarounds.json"
_HARNESS = f"{HARNESS}.py"
# The checkpoint is removed first, so that none is left without its data.
_BESIDE_RESULT = (
    *(CASE_FILE, REPRO, _HARNESS, DATA, PROGRAM, ISSUE, OTHERS, ORIGINAL, WORKAROUNDS),
    "__pycache__",
)


def write_case(
    folder: Path, saved: Saved, store: Path, limits: dict[str, float] | None = None
) -> None:
    """Data files never change under their name. New ones come first, and old ones go last."""
    data, names = folder / DATA, saved.case.files()
    for name in names:
        if not (data / name).exists():
            with replacing(data / name) as temporary:
                link_or_copy(store / name, temporary)
    write_atomic(folder / CASE_FILE, msgspec.json.encode(saved))
    write_atomic(folder / _HARNESS, harness_source())
    write_atomic(folder / REPRO, repro_source(saved.case, _heading(saved.failure), limits))
    for file in data.glob("*"):
        if file.name not in names:
            file.unlink()
    with suppress(OSError):
        data.rmdir()


def save_numbered(out: Path, kind: str, save: Callable[[Path], None]) -> Path:
    """Save into the first free folder of `out` with a name such as `aoti-1`."""
    out.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := (out / f"{kind}-{number}").resolve()).mkdir()
            break
    try:
        save(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def next_step(folder: Path, level: int) -> str:
    if level == REPRO_ONLY or not (folder / CASE_FILE).exists():
        return shlex.join(["python", str(folder / REPRO)])
    return shlex.join(["aoti-minifier", "minify", str(folder), "-o", f"{folder}-minified"])


def _heading(failure: Failure | None) -> str:
    lines = [str(failure)[:400]] if failure else []
    return "\n".join([*lines, "Exits with 0 once the fault is fixed, and not before."])


def write_result(folder: Path, result: Result) -> None:
    write_atomic(folder / RESULT_FILE, msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def read_result(folder: Path) -> Result | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(read_json(folder / RESULT_FILE), type=Result)
    return None


def is_ours(folder: Path) -> bool:
    """Whether a run of the minifier wrote into this folder."""
    if read_result(folder):
        return True
    with suppress(OSError), (folder / CASE_FILE).open("rb") as file:
        return file.read(100).startswith(b'{"format":')
    return False


def replace_result(folder: Path, result: Result) -> None:
    """Remove an earlier result, and leave what the user has put beside it.

    The new `result.json` comes first: it marks the folder as ours, whichever later write fails.
    """
    write_result(folder, result)
    for path in [*(folder / name for name in _BESIDE_RESULT), *folder.glob(".tmp-*")]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def claimed_folder(folder: Path, ours: Callable[[Path], bool] = is_ours) -> Iterator[None]:
    """Hold an output folder for one run. It is removed again if it was new and stays empty."""
    new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A run that was killed before its first checkpoint may have left these.
        content = {path.name for path in folder.iterdir() if not path.name.startswith(".tmp-")}
        early = {LOCK_NAME, DATA} if LOCK_NAME in content else set()
        if content - early and not ours(folder):
            raise InputError(f"{folder} holds other files; choose a new or empty folder")
        lock = folder_lock(folder)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as the output folder: {error.strerror}") from error
    try:
        for stale in folder.glob(".tmp-*"):
            stale.unlink()
        yield
    finally:
        (folder / LOCK_NAME).unlink(missing_ok=True)
        lock.release()
        if new:
            with suppress(OSError):
                folder.rmdir()
