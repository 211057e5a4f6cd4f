"""`record`, and the same for a process that a traced one has started."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .._common.text import error_line
from .._format.archive import pack
from .._format.folder import Options, make_options, read_manifest, record_exit
from .._format.gaps import Missing
from .._format.layout import ARCHIVE
from .._format.model import Gap
from .._format.storage import TraceError
from .launch import child_variables, inherited_folder, started_trace

if TYPE_CHECKING:
    from .inductor.hooks import Recorder

# Torch is patched once, so only the last of these is running.
_recorders: list[Recorder] = []


@contextmanager
def record(
    folder: str | os.PathLike[str],
    *,
    profile: bool = False,
    memory: bool = False,
    cprofile: bool = False,
    skip: Iterable[str] = (),
    force: bool = False,
    save_inputs: bool = False,
    on_finish: Callable[[Path], object] | None = None,
) -> Iterator[None]:
    """Trace what is compiled inside the block, by this process and those it starts.

    On the way out, also after an exception, torch is left as it was found and `folder` gets its
    diagrams and `report.html`. Read the result with `load(folder)`.

    Args:
        folder: A new or empty folder.
        profile: Time the whole block, its steps and every kernel call.
        memory: Find the peak of memory, and the lines that hold it. This slows Python code down.
        cprofile: Keep a cProfile of each compile.
        skip: Names of artifacts to leave out.
        force: Replace an earlier trace in `folder`.
        save_inputs: Keep each graph's first input tensors, weights among them, for `replay`.
        on_finish: Called at the end, also after an exception, with the path of an archive of the
            trace. The archive holds copies of the source files that were compiled.
    """
    root = Path(folder).resolve()
    options = make_options(profile, cprofile, skip, save_inputs, memory)
    if on_finish is not None and not callable(on_finish):
        raise TraceError(f"on_finish must be a function of the archive's path, not {on_finish!r}")
    import torch  # noqa: F401  (a traced process starts recording when it imports torch)

    with ExitStack() as stack:
        if root == inherited_folder() and _recorders:
            if on_finish:
                stack.callback(_finish, root, on_finish)
                stack.callback(_recorders[-1].flush)
        else:
            recorder = _new_recorder(root, options)
            stack.enter_context(started_trace(root, sys.argv, options, force))
            stack.callback(_finish, root, on_finish)
            stack.enter_context(_recording_exit(root))
            stack.enter_context(_environment(child_variables(root)))
            stack.enter_context(_running(recorder))
        yield


def join_launch() -> None:
    """Record into the folder that the environment names, until this process ends."""
    if folder := inherited_folder():
        recorder = _new_recorder(folder, read_manifest(folder).options)
        _recorders.append(recorder)
        recorder.start()
        atexit.register(recorder.finish)


def _new_recorder(folder: Path, options: Options) -> Recorder:
    from .inductor.hooks import Recorder

    recorder = Recorder(folder, options)
    # A forked worker ends without running atexit handlers.
    multiprocessing.util.register_after_fork(
        recorder, lambda it: multiprocessing.util.Finalize(None, it.finish, exitpriority=0)
    )
    return recorder


@contextmanager
def _running(recorder: Recorder) -> Iterator[None]:
    if _recorders:
        _recorders[-1].pause_for(recorder.folder)
    _recorders.append(recorder)
    try:
        recorder.start()
        yield
    finally:
        _recorders.remove(recorder)
        recorder.stop()
        recorder.session.close()
        if _recorders:
            _recorders[-1].start()


@contextmanager
def _recording_exit(folder: Path) -> Iterator[None]:
    pid, gap = os.getpid(), None
    try:
        yield
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            gap = Gap(Missing.END_OF_PROGRAM.part(), f"it raised {error_line(error)}")
        raise
    finally:
        # If this cannot be written, the trace says that it has not ended.
        with suppress(OSError, TraceError):
            if os.getpid() == pid:
                record_exit(folder, None, gap)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _finish(folder: Path, on_finish: Callable[[Path], object] | None) -> None:
    from .._views.files import write_views

    try:
        notes = write_views(folder)
    except Exception as error:
        notes = [f"the report could not be written: {error}"]
    for note in notes:
        print(f"inductor-trace: {note}", file=sys.stderr)
    if on_finish:
        print(f"inductor-trace: {pack(folder, folder / ARCHIVE)}", file=sys.stderr)
        on_finish(folder / ARCHIVE)
