"""`inductor-trace run` on programs that exit, die and start others."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import inductor_trace

from .support import cli

COMPILE = "torch.compile(lambda x: x @ x)(torch.ones(16, 16))"


def script(folder, text, name="program.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def test_arguments_streams_and_exit_code_are_the_programs_own(tmp_path):
    program = script(
        tmp_path,
        """
        import json, sys
        print(json.dumps([__name__, sys.argv[1:], sys.path, input(), "torch" in sys.modules]))
        sys.stderr.write("mine")
        sys.exit(7)
        """,
    )
    args = ["--force", "-o", "a b", "--", "--help", "$HOME", "-m"]
    traced = cli("run", "-q", "-o", tmp_path / "t", program, *args, input="typed")
    plain = subprocess.run(
        [sys.executable, program, *args], input="typed", capture_output=True, text=True
    )
    assert (traced.returncode, traced.stdout, traced.stderr) == (7, plain.stdout, "mine")
    assert inductor_trace.load(tmp_path / "t").exit_code == 7
    assert "Nothing was compiled" in cli("show", tmp_path / "t").stdout


def test_a_module_and_the_users_own_sitecustomize(tmp_path):
    script(
        tmp_path, "import sys, sitecustomize; print(sitecustomize.MINE, sys.argv[1:])", "tool.py"
    )
    script(tmp_path, "MINE = 'kept'", "sitecustomize.py")
    env = {"PYTHONPATH": str(tmp_path)}
    result = cli("run", "-o", "t", "-m", "tool", "--profile", cwd=tmp_path, env=env)
    assert result.stdout == "kept ['--profile']\n"


def test_a_killed_program_leaves_what_had_finished(tmp_path):
    program = script(
        tmp_path,
        """
        import os, signal, torch
        f = torch.compile(lambda x: x @ x)
        for _ in range(4):
            f(torch.ones(16, 16))
        def hang(x):
            return x + 1
        torch.compile(hang, backend=lambda *_: os.kill(os.getpid(), signal.SIGKILL))(torch.ones(1))
        """,
    )
    result = cli("run", "--profile", "-o", tmp_path / "t", program)
    assert result.returncode == -signal.SIGKILL
    assert "killed by signal 9 (SIGKILL)" in result.stderr
    trace = inductor_trace.load(tmp_path / "t")
    assert trace.graphs[0].calls[0].runs == 3
    assert ["hang" in gap.part for gap in trace.gaps] == [True]
    assert (tmp_path / "t" / "report.html").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program(tmp_path, number):
    program = script(
        tmp_path,
        f"""
        import signal, sys, time
        signal.signal({int(number)}, lambda *_: sys.exit(42))
        print("ready", flush=True)
        time.sleep(120)
        """,
    )
    command = [sys.executable, "-m", "inductor_trace", "run", "-o", tmp_path / "t", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == 42


def test_forked_and_spawned_workers_share_the_folder_and_an_error_loses_nothing(tmp_path):
    program = script(
        tmp_path,
        """
        import multiprocessing, torch
        def work():
            f = torch.compile(lambda x: x @ x)
            for _ in range(3):
                f(torch.ones(16, 16))
        if __name__ == "__main__":
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
            for method in ("fork", "spawn"):
                worker = multiprocessing.get_context(method).Process(target=work)
                worker.start()
                worker.join()
            raise ValueError("late")
        """,
    )
    result = cli("run", "--profile", "-o", tmp_path / "t", program)
    assert result.returncode == 1 and "ValueError: late" in result.stderr
    trace = inductor_trace.load(tmp_path / "t")
    assert [process.name for process in trace.processes] == ["p0", "p1", "p2"]
    assert [(graph.id[:3], graph.runs) for graph in trace.graphs] == [("p1-", 2), ("p2-", 2)]
    assert trace.gaps == ()


def test_the_ranks_of_torchrun_share_a_folder(tmp_path):
    program = script(
        tmp_path,
        f"""
        import sys, torch, inductor_trace
        with inductor_trace.record(sys.argv[1], force=True):
            {COMPILE}
        """,
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    subprocess.run([*launcher, *meeting, program, tmp_path / "t"], check=True, timeout=600)
    shown = json.loads(cli("show", tmp_path / "t", "--json").stdout)
    assert [graph["rank"] for graph in shown["graphs"]] == [0, 1]


def test_an_earlier_trace_is_replaced_only_with_force(copy, tmp_path):
    program = script(tmp_path, "print('ran')")
    (copy / "notes.txt").write_text("mine")
    for args, cause in [([program], "--force"), (["--force", "absent.py"], "does not exist")]:
        refused = cli("run", "-o", copy, *args)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert cause in refused.stderr
        assert len(inductor_trace.load(copy).graphs) == 2
    with (
        pytest.raises(inductor_trace.TraceError, match="already holds"),
        inductor_trace.record(copy),
    ):
        pass
    assert cli("run", "--force", "-o", copy, program).stdout == "ran\n"
    assert inductor_trace.load(copy).graphs == ()
    assert (copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["-o", ".", "--force", "program.py"], "holds other files"),
        (["-o", "program.py", "--force", "program.py"], "is a file"),
        (["-o", "program.py/below", "program.py"], "cannot write"),
        (["-o", "t", "--skip", "log", "program.py"], "no artifact is named 'log'"),
        (["-o", "t", "-m", "no_such_module"], "no module named"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, args, cause):
    script(tmp_path, "print('ran')")
    result = cli("run", *args, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
    assert os.listdir(tmp_path) == ["program.py"]  # noqa: PTH208
