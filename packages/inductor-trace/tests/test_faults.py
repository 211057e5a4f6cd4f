"""Tracing must not fail the user's compile, change what it prints, or leave anything behind."""

import logging
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch

import inductor_trace
from inductor_trace._recording.inductor.cache import code_version
from inductor_trace._recording.patches import WRAPPER_CODE

from .support import cli

X = torch.randn(16, 16)
PACKAGE = Path(inductor_trace.__file__).parent


def compile_and_check(runs=1):
    compiled = torch.compile(lambda x: x @ x)
    for _ in range(runs):
        torch.testing.assert_close(compiled(X), X @ X)
    return compiled


def broken(*args, **kwargs):
    raise RuntimeError("broken on purpose")


@pytest.mark.parametrize(
    "target",
    [
        "inductor_trace._recording.inductor.origins.stamp",
        "inductor_trace._recording.inductor.origins.fingerprint",
        "inductor_trace._recording.inductor.hooks.extern_work",
        "inductor_trace._recording.inductor.costs.moved_bytes",
        "inductor_trace._recording.inductor.markers.find_sites",
        "inductor_trace._recording.inductor.events._frame",
        "inductor_trace._recording.timing.timer.add_probes",
        "inductor_trace._recording.timing.tally.Tally.take_times",
        "torch._inductor.scheduler.BaseSchedulerNode.debug_str",
    ],
)
def test_a_part_that_breaks_is_named_and_the_compile_continues(traced, monkeypatch, target):
    monkeypatch.setattr(target, broken)
    trace = traced(lambda: compile_and_check(2), complete=False, profile=True)
    assert any("broken on purpose" in gap.reason for gap in trace.gaps)
    assert "Not collected" in cli("show", traced.folder).stdout


def test_a_hook_that_this_torch_lacks_is_named(traced, monkeypatch):
    monkeypatch.delattr("torch._inductor.select_algorithm.AlgorithmSelectorCache.do_autotuning")
    trace = traced(compile_and_check, complete=False)
    assert [gap.part for gap in trace.gaps] == ["autotuning"]
    assert trace.graphs[0].calls


def test_a_folder_that_vanishes_costs_only_the_trace(tmp_path, capsys):
    torch.compiler.reset()
    with inductor_trace.record(tmp_path / "trace", profile=True):
        shutil.rmtree(tmp_path / "trace")
        (tmp_path / "trace").write_text("in the way")
        compile_and_check(3)
    assert capsys.readouterr().err.count("cannot write to") == 1


def test_a_change_to_any_source_file_changes_the_cache_key(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "package")
    files = list(package.rglob("*.py"))
    # In a checkout, the shared code is behind a link.
    (package / "_common").rename(tmp_path / "common")
    (package / "_common").symlink_to(tmp_path / "common")
    versions = {code_version.__wrapped__(package)}
    assert versions == {code_version()}
    for file in files:
        file.write_bytes(file.read_bytes() + b"\n")
        versions.add(code_version.__wrapped__(package))
    assert len(versions) == len(files) + 1


def wrappers():
    found = []
    for name, module in list(sys.modules.items()):
        if name.startswith("torch") and hasattr(module, "__file__"):
            for value in list(vars(module).values()):
                is_owner = issubclass(type(value), type | logging.Logger)
                for member in list(vars(value).values()) if is_owner else [value]:
                    member = member.__func__ if type(member) is staticmethod else member
                    if type(member) is type(broken) and member.__code__ is WRAPPER_CODE:
                        found.append(member)
    return found


def test_everything_is_put_back_also_after_an_exception(tmp_path):
    def state():
        return dict(os.environ), list(sys.meta_path), torch._inductor.config.get_config_copy()

    torch.compiler.reset()
    compile_and_check()
    torch.compiler.reset()
    before = state()
    with pytest.raises(KeyError), inductor_trace.record(tmp_path, profile=True):
        compiled = compile_and_check(3)
        assert wrappers()
        raise KeyError
    assert (state(), wrappers()) == (before, [])
    compiled(X)
    assert inductor_trace.load(tmp_path).graphs[0].runs == 2
    assert (tmp_path / "report.html").exists()


def test_without_profile_no_code_of_ours_runs_in_a_compiled_call(traced):
    files = set()

    def run():
        compiled = compile_and_check()
        sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
        compiled(X)
        sys.setprofile(None)

    traced(run)
    assert any("output_code" in file or "runtime_wrappers" in file for file in files)
    assert not any(Path(file).is_relative_to(PACKAGE) for file in files)


def test_the_users_own_logging_is_unchanged(traced):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logger = logging.getLogger("torch._inductor.compile_fx")
    logger.addHandler(handler)
    try:
        traced(compile_and_check)
        assert records == []
        logger.setLevel(logging.DEBUG)
        with torch._inductor.config.patch(fx_graph_cache=False):
            traced(compile_and_check)
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
    assert "compile_fx.py" in {record.filename for record in records}
    assert not any("inductor_trace" in record.pathname for record in records)


def test_a_graph_from_before_recording_is_named(traced):
    torch.compiler.reset()
    compiled = compile_and_check()
    with inductor_trace.record(traced.folder, profile=True):
        compiled(X)
    (gap,) = inductor_trace.load(traced.folder).gaps
    assert "before recording" in gap.reason


def test_calls_from_several_threads_are_all_counted(traced):
    def run():
        compiled = compile_and_check()
        threads = [
            threading.Thread(target=lambda: [compiled(X) for _ in range(25)]) for _ in "abcd"
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    trace = traced(run, profile=True, complete=False)
    assert trace.graphs[0].calls[0].runs == 100
    assert [gap.part for gap in trace.gaps] == ["the time of the whole run"]


def test_an_inner_recording_takes_over_and_hands_back(traced, tmp_path):
    def run():
        with inductor_trace.record(tmp_path / "inner"):
            compile_and_check()
        with inductor_trace.record(traced.folder):
            torch.compile(lambda x: x.T @ x)(X)

    outer = traced(run, complete=False)
    assert len(outer.graphs) == len(inductor_trace.load(tmp_path / "inner").graphs) == 1
    assert [str(tmp_path / "inner") in gap.reason for gap in outer.gaps] == [True]
