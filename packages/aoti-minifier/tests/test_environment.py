"""Faults of the machine are never the compiler's. `test_children.py` has those of real queries."""

import ast
import errno
import itertools
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import torch
from torch._inductor.exc import CppCompileError, InvalidCxxCompiler

import aoti_minifier
from aoti_minifier import InputError
from aoti_minifier._case import environment
from aoti_minifier._case.failure import Failure
from aoti_minifier._case.formats import Saved
from aoti_minifier._case.job import Build, Reply
from aoti_minifier._case.script import harness_source
from aoti_minifier._commands.minify import _earlier_search
from aoti_minifier._input.open import open_source
from aoti_minifier._output.folder import claimed_folder, read_result, write_case, write_result
from aoti_minifier._output.progress import Progress
from aoti_minifier._queries.answer import read_answer
from aoti_minifier._search.checkpoints import Checkpoints
from aoti_minifier._search.oracle import Oracle
from aoti_minifier._torch import harness, package


def os_error(name):
    return OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


def from_compiler(output, compiler="g++"):
    return CppCompileError([compiler, "a.kernel.cpp"], output)


@pytest.fixture
def model(mlp, tmp_path):
    torch.export.save(mlp({0: torch.relu}, layers=1), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (os_error("ENOSPC"), "disk is full"),
        (os_error("EDQUOT"), "quota"),
        (os_error("EMFILE"), "open files"),
        (os_error("ENFILE"), "open files"),
        (os_error("EAGAIN"), "no process"),
        (os_error("EROFS"), "Read-only"),
        (os_error("EACCES"), "Permission"),
        (os_error("ENOMEM"), "out of memory"),
        (MemoryError(), "out of memory"),
        (InvalidCxxCompiler(), "compiler is missing"),
        (from_compiler("/usr/bin/ld: final link failed: No space left on device"), "disk is full"),
        (from_compiler("g++: fatal error: Killed signal terminated program cc1plus"), "killed"),
        (from_compiler("a.h:1:10: fatal error: Python.h: No such file or directory"), "incomplete"),
        (from_compiler("", compiler="false"), "even a trivial program"),
        (RuntimeError("Failed to extract, mz_zip error string: write callback failed"), "be full"),
    ],
)
def test_a_fault_of_the_machine_is_named_in_one_line(error, cause):
    wrapped = RuntimeError("the backend raised")
    wrapped.inner_exception = error
    report = harness.describe(wrapped, "compile")
    assert (report.kind, "\n" in report.message) == ("environment", False)
    with pytest.raises(InputError, match=cause):
        read_answer(Reply("compile", msgspec.to_builtins(report)))


@pytest.mark.parametrize(
    ("error", "stage", "kind"),
    [
        (from_compiler('k.cpp:1: error: no x\n    1 | x("out of memory");'), "compile", "compile"),
        (from_compiler("g++: warning: a: Permission denied\nk: error: no"), "compile", "compile"),
        (FileNotFoundError(2, "No such file or directory", "a.so"), "load", "runtime"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "run", "runtime"),
    ],
)
def test_what_only_looks_like_one_is_still_a_failure(error, stage, kind):
    assert harness.describe(error, stage).kind == kind


def test_an_error_that_does_not_name_the_full_disk():
    with mock.patch.object(environment.tempfile, "TemporaryFile", side_effect=os_error("ENOSPC")):
        assert "disk is full" in harness.describe(RuntimeError("file too short"), "load").message


def test_running_out_of_memory_in_the_float64_runs_is_no_crash():
    answer = read_answer(Reply("compare", death="over the memory limit", over_memory=True))
    with pytest.raises(InputError, match=r"cannot be compared: .*raise --memory"):
        answer.require_valid()


def test_compile_and_package_saves_no_case_for_a_full_disk(mlp, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(package, "original_compile", mock.Mock(side_effect=os_error("ENOSPC")))
    with pytest.raises(OSError, match="No space"):
        aoti_minifier.compile_and_package(mlp({}, 1), out=tmp_path / "cases")
    assert "no case is saved, since the disk is full" in capsys.readouterr().err
    assert not (tmp_path / "cases").exists()


def failing_write(number):
    count, replace = itertools.count(), os.replace

    def write(source, destination):
        if next(count) >= number:
            raise os_error("ENOSPC")
        replace(source, destination)

    return mock.patch("os.replace", write)


@pytest.mark.parametrize("users_file", [False, True])
def test_the_folder_can_be_used_again_whichever_write_fails(model, tmp_path, users_file):
    store = SimpleNamespace(folder=tmp_path)
    runner = SimpleNamespace(queries=0, threads=1, notes=[], store=store, fetch=lambda case: None)
    (tmp_path / "program.pt2").write_bytes(model.read_bytes())

    def first_checkpoint(out):
        with open_source(model) as source, claimed_folder(out):
            _earlier_search(out, source, force=False)
            oracle = Oracle(runner, source.case, Failure("runtime", "run", "", ""), Build.FAST)
            Checkpoints(source, out, runner, Progress(False), 0).save_first(oracle)

    for number in range(6):
        out = tmp_path / f"out{number}"
        if users_file:
            first_checkpoint(out)
            (out / "notes.txt").write_text("mine")
        with failing_write(number), pytest.raises(OSError, match="No space"):
            first_checkpoint(out)
        first_checkpoint(out)
        assert (out / "repro.py").exists()
        assert (out / "notes.txt").exists() == users_file


@pytest.mark.slow
def test_a_result_whose_last_write_failed_is_completed(model, tmp_path):
    def write(folder, result):
        if result.status == "minified":
            raise os_error("ENOSPC")
        write_result(folder, result)

    arguments = model, tmp_path / "out", {"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}
    with (
        mock.patch("aoti_minifier._search.checkpoints.write_result", write),
        pytest.raises(OSError, match="No space"),
    ):
        aoti_minifier.minify(*arguments)
    assert aoti_minifier.minify(*arguments).status == "minified"
    assert read_result(tmp_path / "out").status == "minified"


def test_no_compiler_for_a_folder_whose_own_harness_is_older(cli, model):
    with open_source(model) as source:
        (cli.cwd / "program.pt2").write_bytes(model.read_bytes())
        write_case(cli.cwd / "case", Saved(case=source.case), cli.cwd)
    (cli.cwd / "case/repro_harness.py").write_text("def main(*arguments):\n    return 1\n")
    error = cli("run", "case", code=2, env={"CXX": "no-such-compiler"}).err
    assert error.startswith("error: the C++ compiler is missing")
    assert error.count("\n") == 1


@pytest.mark.slow
def test_a_failed_write_of_a_package_ends_a_repro_with_2_and_no_abort(tmp_path):
    (tmp_path / "repro_harness.py").write_text(harness_source())
    script = """if True:
        import resource, sys, torch, repro_harness

        def export():
            program = torch.export.export(torch.nn.Linear(512, 512), (torch.ones(1, 512),))
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
            torch.export.save(program, "model.pt2")

        sys.exit(repro_harness.main(export, {}))
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 2
    assert done.stdout.startswith(b"cannot test: a file ")


def test_the_parts_of_the_harness_define_no_name_twice():
    body = ast.parse(harness_source()).body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    targets = [target for node in body if isinstance(node, ast.Assign) for target in node.targets]
    counts = Counter([*names, *map(ast.unparse, targets)])
    assert [name for name, count in counts.items() if count > 1] == []
