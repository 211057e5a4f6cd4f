"""`diagnose` and `watch` on whole programs."""

import json
import math
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from aoti_minifier._case.diagnosis import Diagnosis
from aoti_minifier._case.watching import Checked, Fault, Place, Spot
from aoti_minifier._commands.diagnose import _Diagnoser
from aoti_minifier._errors import MachineError
from aoti_minifier._queries.program import Run
from aoti_minifier._search.remedies import Remedy

TESTS = Path(__file__).parent
MANUAL = (TESTS.parent / "README.md").read_text()
TRAINING = """
    import sys, torch, faulty_backends
    from torch import nn

    class Gate(nn.Module):
        def forward(self, x):
            return x.tanh() * x

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
            self.gate = Gate()

        def forward(self, x):
            x = nn.functional.dropout(self.norm(self.first(x)), 0.2)
            return self.last(self.gate(x))

    def main(backend, steps):
        torch.manual_seed(0)
        model = Net()
        step = torch.compile(model, backend=getattr(faulty_backends, backend, backend))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number in range(int(steps)):
            optimizer.zero_grad()
            loss = step(torch.randn(6 + 2 * (number > 0) + 3 * (number == 5), 4)).square().mean()
            loss.backward()
            optimizer.step()
            print([x.item().hex() for x in (loss, model.norm.running_var.sum(), torch.rand(1))])

    if __name__ == "__main__":
        main(*sys.argv[1:])
"""


def write(cli, text, name="train.py"):
    shutil.copy(TESTS / "faulty_backends.py", cli.cwd)
    (cli.cwd / name).write_text(textwrap.dedent(text))


def python(cli, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cli.cwd, capture_output=True, text=True)


def diagnosis(cli):
    return json.loads((cli.cwd / "out/diagnosis.json").read_text())


def pasted(cli, finding):
    script = finding["workaround"] + (cli.cwd / "train.py").read_text()
    (cli.cwd / "fixed.py").write_text(script)
    return "fixed.py"


def moved_repro(cli, finding):
    repro = cli.cwd / "out" / finding["repro"]
    return python(cli, Path(shutil.copytree(repro.parent, cli.cwd / "moved"), repro.name))


def test_the_manuals_example(cli):
    blocks = [re.search(rf"```{name}\n(.*?)```", MANUAL, re.DOTALL)[1] for name in ("python", "sh")]
    write(cli, blocks[0])
    command = shlex.split(blocks[1])[1:]
    printed = cli(*command, code=1).out
    [finding] = diagnosis(cli)["findings"]
    assert (finding["kind"], finding["ops"]) == ("accuracy", ["aten.relu.default"])
    assert finding["stage"] == "Inductor lowering"
    assert finding["workaround"] in printed
    assert re.search(r"runs at [\d.]+ times eager's speed", printed)
    assert not cli.processes()
    # The same command only says it again, and another program's needs --force.
    assert printed.endswith(cli(*command, code=1).out)
    assert "--force" in cli(*command, "--more", code=2).err


def test_a_healthy_job_runs_to_the_bit_as_it_did_and_is_stopped(cli):
    write(cli, TRAINING)
    plain = python(cli, "train.py", "aot_eager", 8).stdout
    done = cli("diagnose", "-o", "out", "--max-calls", 7, "-m", "train", "aot_eager", 10**9)
    assert done.out.startswith(plain + "No fault was found")
    assert "Not checked: what follows 7 calls" in done.out
    found = diagnosis(cli)
    # The first graph's one call, and of the second its calls 1, 2 and 4 and a new shape.
    assert (found["checked_calls"], found["traced_calls"], found["findings"]) == (5, 7, [])
    assert not cli.processes()


@pytest.mark.slow
def test_a_wrong_gradient_behind_dropout_and_a_spent_budget(cli):
    write(cli, TRAINING)
    command = "diagnose", "-o", "out", "train.py", "wrong_gradient", 3
    assert "budget is spent" in cli(command[0], "--budget", 0.5, *command[1:], code=2).out
    process = cli.start(*command)
    cli.wait_for((cli.cwd / "out/finding-1/case.json").exists)
    process.terminate()
    process.communicate()
    resumed = cli(*command, code=1)
    assert "resuming from the checkpoint" in resumed.err
    [finding] = diagnosis(cli)["findings"]
    assert (finding["stage"], finding["ops"]) == ("backend wrong_gradient", ["aten.tanh.default"])
    assert finding["effect"] == "leave Gate.forward uncompiled"
    assert "the gradient of input 0" in moved_repro(cli, finding).stdout
    fixed = python(cli, pasted(cli, finding), "wrong_gradient", 3).stdout
    assert fixed == python(cli, "train.py", "aot_eager", 3).stdout


@pytest.mark.slow
def test_a_crash(cli):
    write(cli, TRAINING)
    cli("diagnose", "-o", "out", "train.py", "crashing", 2, code=1)
    [finding] = diagnosis(cli)["findings"]
    assert (finding["kind"], finding["ops"]) == ("crash", ["aten.tanh.default"])
    assert python(cli, pasted(cli, finding), "crashing", 2).returncode == 0


@pytest.mark.slow
def test_a_fault_of_tracing_gives_the_function_and_the_value(cli):
    script = """
        import torch

        class Meter:
            def add(self, x):
                if not torch.compiler.is_compiling():  # stands for a write that Dynamo loses
                    seen.append(x.sum())

        seen, meter = [], Meter()

        @torch.compile(backend="eager")
        def step(x):
            meter.add(x)
            return x.sin()

        step(torch.randn(3))
        print(len(seen))
    """
    write(cli, script)
    cli("diagnose", "-o", "out", "train.py", code=1)
    [finding] = diagnosis(cli)["findings"]
    assert (finding["stage"], finding["message"]) == ("Dynamo", "len(seen) is 0, not 1")
    again = moved_repro(cli, finding)
    assert (again.returncode, "len(seen) is 0" in again.stdout) == (1, True), again.stderr
    assert python(cli, pasted(cli, finding)).stdout == "1\n"


@pytest.mark.slow
def test_a_fault_of_export_is_avoided_in_its_other_mode(cli):
    script = """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                # It stands for an operator that only strict export traces wrongly.
                return x + (2 if torch.compiler.is_dynamo_compiling() else 1)

        program = torch.export.export(Net(), (torch.zeros(1),), strict=True)
        print(program.module()(torch.zeros(1)).item())
    """
    write(cli, script)
    cli("diagnose", "-o", "out", "train.py", code=1)
    [finding] = diagnosis(cli)["findings"]
    assert (finding["kind"], finding["stage"]) == ("accuracy", "export")
    assert "result[0]" in moved_repro(cli, finding).stdout
    assert python(cli, pasted(cli, finding)).stdout == "1.0\n"


@pytest.mark.slow
def test_watch_follows_ranks_and_keeps_the_sizes_of_a_later_call(cli):
    script = """
        import os, torch, faulty_backends

        torch.distributed.init_process_group("gloo")

        class Layer(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()

        model = torch.nn.parallel.DistributedDataParallel(Layer(4, 4))
        step = torch.compile(model, backend=faulty_backends.wrong_when_odd, dynamic=True)
        for rows in (6, 8 + int(os.environ["RANK"])):
            step(torch.randn(rows, 4)).sum().backward()
        torch.distributed.destroy_process_group()
    """
    write(cli, script)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "train.py"
    watched = cli("watch", "--repro-level", 4, "-o", "cases", *torchrun, code=1)
    assert "4 of 4 calls with gradients" in watched.err
    [repro] = cli.cwd.glob("cases/*/repro.py")
    assert "new_zeros([6, 4])" in repro.read_text()
    assert "accuracy failure" in python(cli, repro).stdout


def test_a_program_that_compiles_nothing_or_fails_by_itself_is_no_pass(cli):
    write(cli, "raise SystemExit(7)")
    printed = cli("diagnose", "-o", "out", "train.py", code=2).out
    assert "Nothing was checked" in printed
    assert "ends with code 7" in printed
    assert "does not exist" in cli("diagnose", "-o", "out", "missing.py", code=2).err
    (cli.cwd / "diagnosis.json").write_text('{"patient": 1}')
    assert "other files" in cli("diagnose", "--force", "-o", ".", "train.py", code=2).err


def test_watch_leaves_awkward_programs_as_they_are_and_checks_them(cli):
    script = """
        import torch, faulty_backends
        from torch import nn
        from torch.utils.checkpoint import checkpoint

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))
        y = torch.compile(model, backend="aot_eager")(torch.randn(2**21, 4)[5:8])
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()

        optimizer = torch.optim.Adam(model.parameters())
        step = torch.compile(optimizer.step, backend="aot_eager")
        step(), step()

        table = nn.Embedding(4, 8, max_norm=1.0)
        torch.export.export(table, (torch.tensor([1]),))

        def recomputed(x):
            return x.tanh()

        wrong = torch.compile(recomputed, backend=faulty_backends.wrong_gradient)
        checkpoint(wrong, torch.randn(5, requires_grad=True), use_reentrant=True).sum().backward()
        print([x.tolist() for x in (*model.parameters(), table.weight, torch.rand(1))])
    """
    write(cli, script)
    watched = cli("watch", "--repro-level", 4, "-o", "cases", "train.py", code=1)
    assert watched.out == python(cli, "train.py").stdout != ""
    assert re.search(r"Checked: Sequential.forward.*1 of 1 call with gradients", watched.err)
    assert re.search(r"Checked: .*adam.py.*2 of 2 calls", watched.err), watched.err
    assert re.search(r"accuracy failure in recomputed .*the gradient of x", watched.err)


@pytest.mark.slow
def test_a_script_that_cannot_run_twice_verifies_nothing(cli):
    script = """
        import os, torch, faulty_backends
        os.mkdir("first-run")
        torch.compile(lambda x: x.tanh(), backend=faulty_backends.wrong_value)(torch.ones(2))
    """
    write(cli, script)
    printed = cli("diagnose", "-o", "out", "train.py", code=1).out
    assert diagnosis(cli)["findings"][0]["workaround"] is None
    assert "a later run of the program ended early" in printed


LATE = """
    import torch, faulty_backends

    @torch.compile(backend="eager")
    def train(x):
        return x.sin()

    @torch.compile(backend=BACKEND)
    def evaluate(x):
        return x.tanh() + OFFSET

    for _ in range(40):
        train(torch.ones(2))
    print(evaluate(torch.ones(2)))
"""


def test_the_tracing_of_a_function_that_comes_late_is_checked(cli):
    script = LATE.replace("BACKEND", "'eager'").replace("OFFSET", "torch.compiler.is_compiling()")
    write(cli, script)
    cli("diagnose", "-o", "out", "train.py", code=1)
    found = diagnosis(cli)
    assert [(f["stage"], f["effect"]) for f in found["findings"]] == [
        ("Dynamo", "leave evaluate uncompiled")
    ]
    assert found["traced_calls"] == 20 + 1


def diagnoser(folder):
    state = Diagnosis(command=[str(folder / "train.py")], fingerprint="")
    return _Diagnoser(state, folder.resolve(), 300, math.inf, 900)


def test_a_remedy_is_tried_on_the_faulty_graph_however_late_it_comes(cli):
    write(cli, LATE.replace("BACKEND", "faulty_backends.wrong_value").replace("OFFSET", "0"))
    tool = diagnoser(cli.cwd)
    tool.check_graphs()
    [finding] = tool.state.findings
    assert not tool.verify(finding, Remedy("do nothing"), "pass")


@pytest.mark.parametrize(
    ("first_end", "run", "uncompiles", "verified"),
    [
        (0, Run(0, graphs=[Checked(Place("", "train"), "eager", 1, 1)]), False, False),
        (0, Run(0, graphs=[Checked(Place("", "evaluate"), "eager", 1, 1)]), False, True),
        (0, Run(None, timed_out=True), True, False),
        (None, Run(None, timed_out=True), True, True),
    ],
)
def test_which_runs_verify_a_remedy(tmp_path, first_end, run, uncompiles, verified):
    tool, faulty = diagnoser(tmp_path), Place("", "evaluate")
    tool.state.exit_code = first_end
    tool.state.checked = [Checked(place, "eager", 1, 1) for place in (Place("", "train"), faulty)]
    fault = Fault(spot=Spot(faulty, 0, 1), kind="accuracy", message="", compiler="eager")
    assert tool._ran_well(run, fault, Remedy("", uncompiles=uncompiles)) == verified


@pytest.mark.parametrize(
    ("status", "checked", "passed"),
    [
        ("finished", {"export": 1}, True),
        ("finished", {"export": 1, "aoti": 0}, False),
        ("finished", {"inductor": 1}, True),
        ("budget_spent", {"inductor": 1}, False),
    ],
)
def test_only_finished_checks_of_compiled_code_are_a_pass(status, checked, passed):
    graphs = [Checked(Place("", "f"), compiler, 1, count) for compiler, count in checked.items()]
    assert Diagnosis(command=[], fingerprint="", status=status, checked=graphs).passed == passed


def test_a_kill_from_outside_is_no_finding(cli):
    script = """
        import os, signal, torch

        def killed(module, inputs):
            os.kill(os.getpid(), signal.SIGKILL)

        torch.compile(torch.sin, backend=killed)(torch.ones(2))
    """
    write(cli, script)
    assert "SIGKILL from outside" in cli("diagnose", "-o", "out", "train.py", code=2).err
    assert (diagnosis(cli)["status"], diagnosis(cli)["findings"]) == ("unfinished", [])


def test_a_kill_from_outside_in_a_later_run_is_no_pass(tmp_path):
    (tmp_path / "train.py").write_text("import os; os.kill(os.getpid(), 9)")
    tool = diagnoser(tmp_path)
    tool.state.runs, tool.state.functions, tool.state.exit_code = "graphs", 1, 0
    tool.state.checked = [Checked(Place("", "f"), "eager", 1, 1)]
    tool.run()
    assert "SIGKILL" in tool.state.machine_fault
    assert not (tool.state.passed or tool.state.fails_in_eager)


def test_a_fault_of_the_machine_leaves_a_finding_to_be_resumed(tmp_path, monkeypatch):
    def full(*args, **options):
        raise MachineError("the disk is full")

    monkeypatch.setattr("aoti_minifier._commands.fix.open_source", full)
    tool, spot = diagnoser(tmp_path), Spot(Place("", "f"), 0, 1)
    tool.state.runs, cases = "all", [str(tool.out / "cases/forward-1")]
    tool.add([Fault(spot=spot, kind="accuracy", message="", compiler="inductor", cases=cases)])
    tool.run()
    assert (tool.state.status, tool.state.machine_fault) == ("unfinished", "the disk is full")
    assert (tool.state.findings[0].done, tool.state.findings[0].notes) == ("found", [])
