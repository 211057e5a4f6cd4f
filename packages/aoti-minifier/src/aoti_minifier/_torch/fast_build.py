"""A fast build of the very code that AOTInductor generates for the CPU.

Most of a standard build goes into a runtime that is pasted into every wrapper. Here the runtime is
compiled once, and the rest of the wrapper without optimisation. Kernels keep their usual command.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock
from torch._inductor import config, cpp_builder, debug
from torch._inductor.exc import CppCompileError
from torch._inductor.runtime.cache_dir_utils import cache_dir

from .._case.job import CALL_MARK
from .._common._version import __version__
from .._common.files import replacing, write_atomic

_BASE_HEADER = "torch/csrc/inductor/aoti_runtime/model_base.h"
_RUNTIME_END = '} // extern "C"'
_PRELUDE = f"""\
#include <{_BASE_HEADER}>
namespace torch::aot_inductor {{
class AOTInductorModel;
extern template class AOTInductorModelBase<AOTInductorModel>;
}}
#include <torch/csrc/inductor/aoti_include/cpu.h>
#include <cstdio>
"""
# What the wrapper leaves to the runtime. Explicit instantiation ignores access rights.
_INSTANCES = """
template class torch::aot_inductor::AOTInductorModelBase<torch::aot_inductor::AOTInductorModel>;
void* keep_parse_device_str = (void*)&torch::aot_inductor::parse_device_str;
"""
_CALL_COMMENT = re.compile(r"^ *// \[Provenance debug handles\] (\S+)$", re.MULTILINE)

_standard = cpp_builder._run_compile_cmd


class StagePassed(BaseException):
    """The build got past the stage of the failure that is sought."""


class FastBuild:
    """Replaces the function through which Inductor runs the C++ compiler."""

    def __init__(
        self,
        runtimes: Path,
        objects: Path,
        emit: Callable[..., None],
        *,
        until: str = "",
        trace: bool = False,
    ) -> None:
        """`until` is lowering, kernel or wrapper, or runtime to prepare for later builds."""
        self.runtimes, self.objects, self.emit = runtimes, objects, emit
        self.until, self.trace = until, trace
        self.wrapper: list[str] = []
        self.runtime: Path | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        # Libraries that are not linked against torch must find its functions in the process.
        ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"), os.RTLD_GLOBAL)
        tracing = {"trace.provenance_tracking_level": 1} if self.trace else {}
        with mock.patch.object(cpp_builder, "_run_compile_cmd", self), config.patch(tracing):
            yield

    def __call__(self, line: str, cwd: str) -> None:
        command = shlex.split(line)
        if command[1].endswith("wrapper.cpp") and "-c" in command:
            if self.trace:
                self.emit(origins=debug._inductor_kernel_stack_trace)
            # It waits for the kernels, which fail more often and sooner.
            self.wrapper, self.runtime = command, None
            if self.until == "runtime":
                self.compile_wrapper(cwd)
            self.passed("lowering")
        elif command[1].endswith("kernel.cpp") and self.wrapper:
            # The first line is a comment with a path in it.
            source = Path(command[1]).read_text(encoding="utf-8").split("\n", 1)[1]
            self.compile(command, source, cwd)
            self.passed("kernel")
            self.compile_wrapper(cwd)
            self.passed("wrapper")
        elif self.runtime and command[1].endswith("wrapper.o"):
            self.link(command, self.runtime, cwd)
        else:
            _standard(line, cwd)

    def passed(self, stage: str) -> None:
        if self.until == stage:
            raise StagePassed

    def compile(self, command: list[str], source: str, cwd: str) -> None:
        """Run `command`, unless an earlier query compiled the same source in the same way."""
        output = Path(command[command.index("-o") + 1])
        kept = self.objects / f"{_digest(source, *_flags(command))}.o"
        if not kept.exists():
            _standard(shlex.join(command), cwd)
            with replacing(kept) as temporary:
                shutil.copyfile(output, temporary)
        shutil.copyfile(kept, output)

    def compile_wrapper(self, cwd: str) -> None:
        path = Path(self.wrapper[1])
        runtime_source, found, model = path.read_text(encoding="utf-8").partition(_RUNTIME_END)
        if not found or "aoti_include/cpu.h" not in runtime_source or "-DUSE_CUDA" in self.wrapper:
            self.fall_back("the wrapper is not of the usual form", self.wrapper, cwd)
            return
        try:
            folder = self.prepare(runtime_source + found, cwd)
        except CppCompileError as error:
            self.fall_back(
                f"its runtime does not compile: {_first_error(error)}", self.wrapper, cwd
            )
            return
        self.passed("runtime")
        if self.trace:
            model = _CALL_COMMENT.sub(rf'std::fputs("{CALL_MARK}\1\\n", stderr);', model)
        short = path.with_name("fast.wrapper.cpp")
        short.write_text(model, encoding="utf-8")
        output = self.wrapper[self.wrapper.index("-o") + 1]
        header = ["-I", str(folder), "-include", str(folder / "prelude.h")]
        command = [self.wrapper[0], str(short), *header, *self.fast_flags(), "-c", "-o", output]
        try:
            self.compile(command, model, cwd)
        except CppCompileError as error:
            # The error may come from the shortened headers. The standard command decides.
            self.fall_back(f"it fails with: {_first_error(error)}", self.wrapper, cwd)
        else:
            self.runtime = folder / "runtime.o"

    def fast_flags(self) -> list[str]:
        flags = _flags(self.wrapper)
        if "-include" in flags:
            del flags[flags.index("-include") : flags.index("-include") + 2]
        return [*flags, "-O0", "-g0", "-w"]

    def prepare(self, runtime_source: str, cwd: str) -> Path:
        """The folder with the compiled runtime and header. It lasts, in Inductor's cache."""
        compiler, flags = self.wrapper[0], self.fast_flags()
        base = (Path(torch.__file__).parent / "include" / _BASE_HEADER).read_text(encoding="utf-8")
        versions = __version__, torch.__version__, cpp_builder.get_compiler_version_info(compiler)
        folder = self.runtimes / _digest(runtime_source, base, _PRELUDE, *versions, *flags)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if (folder / "runtime.o").exists():
                return folder
            # This one function brings in std::regex, which takes seconds to compile.
            pattern = r"inline (void parse_device_str\(.*?\)) \{\n.*?\n\}\n"
            write_atomic(folder / _BASE_HEADER, re.sub(pattern, r"\1;\n", base, flags=re.DOTALL))
            write_atomic(folder / "prelude.h", _PRELUDE)
            write_atomic(folder / "runtime.cpp", runtime_source + _INSTANCES)
            steps = {
                "prelude.h.gch": ["-I", folder, "-x", "c++-header", folder / "prelude.h"],
                "runtime.o": ["-c", folder / "runtime.cpp"],
            }
            for name, arguments in steps.items():
                with replacing(folder / name) as output:
                    words = [compiler, *arguments, *flags, "-o", output]
                    _standard(shlex.join(map(str, words)), cwd)
        return folder

    def link(self, command: list[str], runtime: Path, cwd: str) -> None:
        # The process has loaded torch already. Reading its symbols takes longer than the link.
        words = [word for word in command if not word.startswith("-ltorch")]
        _standard(shlex.join([*words[:2], str(runtime), *words[2:]]), cwd)

    def fall_back(self, reason: str, command: list[str], cwd: str) -> None:
        self.passed("runtime")
        _standard(shlex.join(command), cwd)
        self.emit(note=f"a wrapper needed the standard build, since {reason}")


def runtime_cache() -> Path:
    return Path(cache_dir(), "aoti_minifier")


def _flags(command: list[str]) -> list[str]:
    """A compile command without its compiler, source and output."""
    flags = command[2:]
    del flags[flags.index("-o") : flags.index("-o") + 2]
    return [flag for flag in flags if flag != "-c"]


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def _first_error(error: CppCompileError) -> str:
    found = re.search(r"error: (.+)", error.output)
    return found[1] if found else str(error.output)[:200]
