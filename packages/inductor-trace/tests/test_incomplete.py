"""A trace knows what it should hold, and who may write to its folder."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
from typer.testing import CliRunner

import inductor_trace
from inductor_trace import CheckError, TraceError
from inductor_trace._cli import app
from inductor_trace._format.folder import Options, read_manifest, record_exit
from inductor_trace._recording import launch

from .support import cli
from .test_import import imported, metrics, record

VIEWS = ["report", "graph_diagram", "orig_fx_graph_diagram"]


def command(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def with_gap(part):
    return lambda f: edit(f / "processes/p0.json", gaps=[{"part": part, "reason": "no hook"}])


def compile_something():
    def f(x):
        print(end="")
        return x + 1

    torch.compile(f, backend="eager")(torch.ones(2))


DAMAGE = {
    "the compile 0_0": lambda f: shutil.rmtree(f / "compiles/0_0"),
    "the process p0": lambda f: (f / "processes/p0.json").unlink(),
    "still running, or was killed": lambda f: edit(f / "inductor-trace.json", exits=0),
    "exited with code 3": lambda f: edit(f / "inductor-trace.json", exit_code=3),
    "3 of the job's 4 ranks": lambda f: edit(f / "processes/p0.json", world_size=4),
    "graphs: no hook": with_gap("graphs"),
    "graphs from the cache": with_gap("graphs from the cache"),
    "a failed graph": with_gap("a failed graph"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_no_command_passes_an_incomplete_trace_or_is_silent(training, copy, tmp_path, words):
    assert command("check", copy, "--max-kernels", 99) == (0, "Passed.")
    DAMAGE[words](copy)
    for args, exit_code in [
        (["check", copy, "--max-kernels", 99], 1),
        (["check", training.folder, "--against", copy], 1),
        (["diff", copy, copy, "-o", tmp_path / "diff.html"], 1),
        (["diff", copy, copy, "--json"], 1),
        (["show", copy], 0),
        (["show", copy, "--kernel", "mm"], 0),
        (["show", copy, "--kernel", "mm", "--json"], 0),
        (["timeline", copy, "-o", tmp_path / "t.json"], 0),
    ]:
        found, output = command(*args)
        assert (found, "incomplete" in output, words in output) == (exit_code, True, True), args
    assert words in json.loads(command("show", copy, "--json")[1])["incomplete"][0]
    assert "trace is incomplete" in (tmp_path / "diff.html").read_text()


def test_a_gap_fails_only_the_limits_that_need_that_part(training, copy):
    with_gap("graphs")(copy)
    inductor_trace.check(copy, max_graph_breaks=0)
    with_gap("kernel times of 0_0-forward")(copy)
    inductor_trace.check(copy, against=training.folder)
    with pytest.raises(CheckError, match="kernel times"):
        inductor_trace.check(copy, against=training.folder, time_threshold=10)


def test_a_time_threshold_does_not_pass_a_graph_that_lost_its_times(training, copy):
    (copy / "graphs/0_0-backward/times.json").unlink()
    with pytest.raises(CheckError, match="0_0-backward was timed in only one"):
        inductor_trace.check(copy, against=training.folder, time_threshold=10)
    assert command("diff", training.folder, copy, "--time-threshold", 10)[0] == 1


def test_a_lost_compile_that_had_no_graph(traced, tmp_path):
    traced(compile_something, skip=VIEWS)
    imported(metrics("f", 1, (0, 0)) + metrics("g", 1, (1, 0)), tmp_path / "trace")
    for folder in (traced.folder, traced.folder / "trace"):
        inductor_trace.check(folder)
        shutil.rmtree(folder / "compiles/0_0")
        with pytest.raises(CheckError, match="the compile 0_0: its folder is missing"):
            inductor_trace.check(folder, max_graph_breaks=0)


def test_a_log_whose_start_is_cut_off(tmp_path):
    log = record("a", None, "one\ntwo").split(b"\n", 1)[1] + metrics("f", 1, (1, 0))
    imported(log, tmp_path)
    with pytest.raises(CheckError, match="starts in the middle"):
        inductor_trace.check(tmp_path / "trace")


@pytest.mark.parametrize("error", [KeyError("late"), SystemExit(2), SystemExit(0)], ids=repr)
def test_a_block_that_has_not_ended_or_has_raised(tmp_path, error):
    torch.compiler.reset()
    with pytest.raises(type(error)), inductor_trace.record(tmp_path, skip=VIEWS):
        compile_something()
        with pytest.raises(CheckError, match="still running"):
            inductor_trace.check(tmp_path)
        raise error
    assert command("check", tmp_path)[0] == (error.args != (0,))


def test_a_compile_that_met_a_full_disk_fails_the_gate(compile_gate, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(pytest.fail.Exception, match="No space"), compile_gate(max_graph_breaks=0):
        torch.compile(lambda x: -x, backend="eager")(torch.ones(1))
        with monkeypatch.context() as patch:
            patch.setattr("pathlib.Path.write_bytes", full)
            patch.setattr("pathlib.Path.mkdir", full)
            compile_something()


def test_one_rank_may_gate_its_own_block(compile_gate, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with compile_gate(max_graph_breaks=1) as folder:
        compile_something()
    assert inductor_trace.load(folder).processes[0].world_size == 2


def test_a_child_that_cannot_be_traced_leaves_a_gap(tmp_path):
    (tmp_path / "torch.py").touch()
    (tmp_path / "p.py").write_text("import sys; sys.modules['msgspec'] = None; import torch")
    assert cli("run", "-q", "-o", "t", "p.py", cwd=tmp_path).returncode == 0
    with pytest.raises(CheckError, match="could not be traced"):
        inductor_trace.check(tmp_path / "t")


def test_force_is_refused_while_a_run_lives_and_works_once_it_is_killed(tmp_path):
    folder, program = tmp_path / "trace", tmp_path / "p.py"
    program.write_text("print(flush=True); input()")
    run = [sys.executable, "-m", "inductor_trace", "run", "-q", "-o", folder, program]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(run, start_new_session=True, **pipes) as first:
        first.stdout.readline()
        before = read_manifest(folder)
        second = cli("run", "-o", folder, "--force", program)
        assert (second.returncode, second.stdout, "in use" in second.stderr) == (2, "", True)
        with pytest.raises(TraceError, match="in use"), inductor_trace.record(folder, force=True):
            pass
        with pytest.raises(TraceError, match="in use"):
            imported(metrics("f", 1, (0, 0)), tmp_path)
        assert read_manifest(folder) == before
        os.killpg(first.pid, signal.SIGKILL)
    assert "was killed" in command("check", folder)[1]
    assert cli("run", "-q", "-o", folder, "--force", program, input="\n").returncode == 0
    assert inductor_trace.load(folder).gaps == ()
    assert list(folder.glob(".running-*")) == []


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Start a trace as a process of a two-node torchrun job would. No connection is made."""

    def start(job, node, force=False, attempt=0, earlier_traces=0):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
        monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
        monkeypatch.setenv("GROUP_RANK", str(node))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"/{job}_{node}/attempt_{attempt}/0/e.json")
        monkeypatch.setitem(launch._starts, tmp_path, earlier_traces)
        return launch.started_trace(tmp_path, [job], Options(), force)

    return start


def test_a_second_multi_node_job_does_not_join_the_first(worker, tmp_path):
    def stored():
        manifest = read_manifest(tmp_path)
        return manifest.command, manifest.starts, manifest.exit_code

    with worker("old", 0), worker("old", 0), worker("old", 1), worker("old", 1, attempt=1):
        record_exit(tmp_path, 3)
        with pytest.raises(TraceError, match="in use"), worker("new", 1, force=True):
            pass
    for node in (0, 1):
        with pytest.raises(TraceError, match="already holds"), worker("new", node):
            pass
    assert stored() == (("old",), 4, 3)
    for node in (1, 0, 1, 0):
        with worker("new", node, force=True):
            record_exit(tmp_path, 0)
    assert stored() == (("new",), 4, 0)


def test_a_rank_waits_for_its_peer_to_end_their_previous_trace(worker, tmp_path):
    peer = worker("job", 1)
    peer.__enter__()
    first = read_manifest(tmp_path).launch
    threading.Timer(0.2, peer.__exit__, (None, None, None)).start()
    with worker("job", 0, force=True, earlier_traces=1):
        assert read_manifest(tmp_path).launch != first
