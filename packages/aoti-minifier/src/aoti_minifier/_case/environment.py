"""Tells a fault of the machine, such as a full disk, from a failure of the compiler."""

from __future__ import annotations

import ctypes
import json
import os
import re
import resource
import subprocess
import tempfile
from pathlib import Path
from typing import Any

# Most faults reach us only as the text that g++, the loader or torch's C++ made of an errno.
_OUT_OF_MEMORY = "the machine is out of memory"
_FAULTS = {
    "the disk is full": r"No space left on device",
    "the disk quota is used up": r"Disk quota exceeded|Quota exceeded",
    "a file is over the size limit (ulimit -f)": r"File too large|File size limit exceeded",
    "the limit on open files is reached (ulimit -n)": r"Too many open files",
    "the limit on CPU time is reached (ulimit -t)": r"CPU time limit exceeded",
    "no process or thread can be started (ulimit -u)": (
        r"Resource temporarily unavailable|can't start new thread"
    ),
    "a file cannot be used": (
        r"Read-only file system|Permission denied|Input/output error|Stale file handle"
    ),
    "a file cannot be written; the disk may be full": (
        r"No usable temporary directory|PytorchStreamWriter failed|unexpected pos \d+ vs \d+"
        r"|mz_zip error string: (write callback|file (write|create|open|close)) failed"
    ),
    "a library cannot be loaded; memory is short, or its folder is mounted noexec": (
        r"failed to map segment from shared object"
    ),
    "the C++ compiler was killed, probably for lack of memory": r"Killed signal terminated program",
    "the C++ compiler is missing or incomplete": (
        r"No working C\+\+ compiler|cannot execute .(cc1plus|as)\b|cannot find -l(gomp|omp|stdc)"
        r"|\b(Python|omp)\.h(: No such file|' file not found)"
    ),
    _OUT_OF_MEMORY: (
        r"(?:Cannot|can't) allocate memory|memory exhausted|out of memory|std::bad_alloc"
        r"|^MemoryError\b"
    ),
}
_PROBE_BYTES = 1 << 18
_TRIVIAL_CPP = "#include <cstddef>\nstd::size_t trivial() { return 0; }\n"


def environment_fault(error: BaseException | str, *, memory: bool = True) -> str:
    """One line if an error, or a program's output, tells of a fault of the machine; else nothing.

    Without `memory`, a failed allocation is taken for one only under `ulimit -v`.
    """
    memory = memory or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    # The source lines that g++ quotes may hold any words, and a warning ends nothing.
    text = error if isinstance(error, str) else "\n".join(_messages(error))
    text = re.sub(r"(?m)^(?: *\d* \|.*|.*\b[wW]arning: .*)$", "", text)
    for fault, pattern in _FAULTS.items():
        found = re.search(pattern, text, re.MULTILINE)
        if found and (memory or fault != _OUT_OF_MEMORY):
            before, after = text[: found.start()].rpartition("\n")[2], text[found.start() :]
            # The start of a long path tells which disk it is on.
            line = re.sub(r"(\S{50})\S{20,}", r"\1...", before + after.partition("\n")[0])
            return f"{fault}: {line.strip()[:400]}"
    return ""


def _messages(error: BaseException | None) -> list[str]:
    """The text of an error and of those that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        inner = getattr(error, "inner_exception", None)
        error = inner if isinstance(inner, BaseException) else error.__cause__ or error.__context__
    return [f"{type(link).__name__}: {link}" for link in reversed(chain)]


def no_room(*folders: Path) -> str:
    """One line if a small file cannot be written here, or where Inductor writes; else nothing.

    Some writers ignore a failed write, and then the error that follows does not name it.
    """
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    for folder in folders or (None, cache):
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(os.urandom(_PROBE_BYTES))
                probe.flush()
        except OSError as error:
            if fault := environment_fault(error.strerror or ""):
                return f"{fault}, in {folder or 'the temporary folder'}"
    return ""


def broken_compiler(compiler: str) -> str:
    """One line if this C++ compiler cannot build even a trivial library; else nothing."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "trivial.cpp").write_text(_TRIVIAL_CPP)
            command = [compiler, "trivial.cpp", "-shared", "-fPIC", "-o", "trivial.so"]
            done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
    except OSError as error:
        return environment_fault(error) or f"the C++ compiler cannot be started: {error}"
    if not done.returncode:
        return ""
    cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[0]
    return f"the C++ compiler {compiler} cannot build even a trivial program: {cause}"


def never_release(error: BaseException) -> None:
    """Keep an error's frames for good, since torch's zip writer may be in one of them.

    After a failed write, that writer aborts the process when it is released, even at exit.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))


def write_event(path: Path, event: dict[str, Any]) -> None:
    """Tell the process that watches this one. If that fails, only the exit code can say why."""
    try:
        with path.open("a", encoding="utf-8") as events:
            print(json.dumps(event), file=events)
    except OSError:
        os._exit(os.EX_IOERR)
