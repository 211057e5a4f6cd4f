"""Builds the C++ loop, once for each torch, Python, compiler and kind of CPU."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from ..._common.files import replacing, write_atomic

_SOURCES = Path(__file__).parent / "csrc"
_TORCH = Path(torch.__file__).parent
_loaded: Any = None


class BuildError(Exception):
    pass


def cache_folder() -> Path:
    if chosen := os.environ.get("NPUGRAPH_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "npugraph-backend"


def loaded() -> Any:
    """The extension if it is in use already, or None."""
    return _loaded


@cache
def load() -> Any:
    """The extension, or a `BuildError` that says why there is none."""
    global _loaded
    try:
        spec: Any = importlib.util.spec_from_file_location("npugraph_loop", _library())
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (BuildError, OSError, ImportError, RuntimeError, ValueError) as error:
        return BuildError(str(error))
    _loaded = module
    return module


def _cpu_features() -> str | None:
    """A cache may be shared between machines, and a tuned build must stay with its own kind."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), None)
    except OSError:
        return None


def _library() -> Path:
    compiler, features = shlex.split(os.environ.get("CXX") or "c++"), _cpu_features()
    identity = [torch.__version__, torch.version.git_version, sys.version, platform.machine()]
    digest = hashlib.sha256(repr([*identity, compiler, features]).encode())
    for source in sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h"), Path(__file__)]):
        digest.update(source.read_bytes())
    library = cache_folder() / f"loop-{digest.hexdigest()[:20]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(compiler, features is not None, library)
    return library


def _compile(compiler: list[str], tuned: bool, library: Path) -> None:
    common = [*compiler, "-std=c++20", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-w"]
    includes = [
        _TORCH / "include",
        _TORCH / "include/torch/csrc/api/include",
        sysconfig.get_paths()["include"],
    ]
    kernels = library.with_suffix(".o")
    tuning = ["-march=native"] if tuned else []
    try:
        _run([*common, "-O3", *tuning, "-c", _SOURCES / "kernels.cpp", "-o", kernels], library)
        with replacing(library) as temporary:
            command = [*common, "-O2", "-shared", _SOURCES / "loop.cpp", kernels, "-o", temporary]
            command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
            command += [f"-I{folder}" for folder in includes]
            command += [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
            command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
            _run(command, library)
    finally:
        kernels.unlink(missing_ok=True)


def _run(command: list[Any], library: Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        log = library.with_suffix(".log")
        write_atomic(log, f"{shlex.join(map(str, command))}\n{result.stdout}{result.stderr}")
        raise BuildError(f"{command[0]} failed; see {log}")
