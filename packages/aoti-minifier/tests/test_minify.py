"""Whole searches, and the ways in which they end."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aoti_minifier

RELU, LOG1P = (f"cpp.inject_{op}_bug_TESTING_ONLY" for op in ("relu", "log1p"))


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(8, 8), nn.Buffer(torch.zeros(8))

    def forward(self, batch, *, scale):
        hidden = self.layer(batch["x"]).tanh()
        self.total.add_(hidden.sum(0))
        hidden = torch.relu(hidden - self.total)
        return {"y": (hidden * scale).to(torch.float64)}


def test_wrong_values_in_a_stateful_model_in_parallel(tmp_path):
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(
        Stateful(),
        ({"x": torch.randn(5, 8)},),
        {"scale": torch.rand(8)},
        dynamic_shapes={"batch": {"x": rows}, "scale": None},
    )
    with ThreadPoolExecutor(2) as executor, torch._inductor.config.patch({RELU: "accuracy"}):
        settings = {"max_fusion_size": 9}
        result = aoti_minifier.minify(program, tmp_path, settings, executor=executor, jobs=2)
    assert (result.status, result.failure.kind) == ("minified", "accuracy")
    assert result.ops == ["aten.relu.default"]
    assert {key: names for key, names in result.needs.items() if names} == {"settings": [RELU]}
    assert "hidden = torch.relu(hidden - self.total)" in (tmp_path / "repro.py").read_text()
    assert "Does not need: real values, strides, dynamic" in (tmp_path / "issue.md").read_text()
    assert not program.state_dict["total"].any()


def test_a_crash_after_ctrl_c_and_a_kill(cli, save_faulty, faulty_ops):
    scratch, out = cli.cwd / "scratch", cli.cwd / "out"
    scratch.mkdir()
    command = ["minify", save_faulty("segfault", torch.randn(9, 9)), "-o", out]
    command += ["--import", faulty_ops.__file__, "--save-dir", scratch]

    def stop(how, when):
        process = cli.start(*command)
        cli.wait_for(when)
        process.send_signal(how)
        process.communicate()
        cli.wait_for(lambda: not cli.processes(), 0 if how == signal.SIGINT else 30)
        assert not list(scratch.iterdir())
        return process.returncode

    assert stop(signal.SIGINT, lambda: list(scratch.glob("*/job-*"))) == 130
    stop(signal.SIGKILL, lambda: (out / "result.json").exists() and len(result_in(out)["ops"]) < 3)
    assert result_in(out)["status"] == "unfinished"
    assert "faulty.misbehave" in (out / "repro.py").read_text()

    assert "resuming from the checkpoint" in cli(*command).err
    assert result_in(out)["failure"]["kind"] == "crash"
    assert result_in(out)["ops"] == ["faulty.misbehave.default"]
    moved = shutil.move(out, cli.cwd / "some where's")
    assert subprocess.run([sys.executable, moved / "repro.py"]).returncode == -signal.SIGSEGV


def test_a_hidden_failure_is_saved_too_and_a_needless_import_goes(cli, mlp):
    torch.export.save(mlp({0: torch.relu, 1: lambda x: x.abs().log1p()}, 2), cli.cwd / "two.pt2")
    bugs = [f"--config={RELU}=compile_error", f"--config={LOG1P}=accuracy"]
    (cli.cwd / "needless.py").touch()
    options = "--skip-sanity", "--export-mode=dynamo", "--import=needless.py"
    printed = cli("minify", "two.pt2", "-o", "out", *bugs, *options).out
    assert not any(
        "needless" in (cli.cwd / "out" / f).read_text() for f in ("repro.py", "issue.md")
    )
    assert result_in(cli.cwd / "out")["ops"] == ["aten.relu.default"]
    assert "Another failure is saved in out/others/1-accuracy: accuracy failure" in printed
    assert "log1p" in (cli.cwd / "out/others/1-accuracy/repro.py").read_text()


@pytest.mark.slow
def test_an_import_that_causes_the_fault_stays(cli, mlp):
    torch.export.save(mlp({0: torch.relu}, 1), cli.cwd / "model.pt2")
    # Only for relu, which the server's warm-up does not use.
    plant = f"import torch._inductor.config as config\nconfig.{RELU} = 'accuracy'\n"
    (cli.cwd / "plant.py").write_text(plant)
    cli("minify", "model.pt2", "-o", "out", "--import=plant.py")
    assert "import plant" in (cli.cwd / "out/repro.py").read_text()


def test_a_healthy_program(cli, mlp):
    torch.export.save(mlp({}, 1), cli.cwd / "model.pt2")
    assert "does not fail" in cli("minify", "model.pt2", "-o", "out", code=1).out
    assert result_in(cli.cwd / "out")["failure"] is None


def test_a_spent_budget(cli, save_faulty, faulty_ops):
    arguments = save_faulty("hang"), "--import", faulty_ops.__file__, "--budget", 2
    assert "budget is spent" in cli("minify", *arguments, "-o", "out", code=3).out
    assert not cli.processes()


def test_a_failure_that_will_not_repeat(cli, save_faulty, faulty_ops):
    arguments = save_faulty("once"), "--import", faulty_ops.__file__
    assert "does not repeat" in cli("minify", *arguments, "-o", "out", code=4).out
    assert (cli.cwd / "out/data/program.pt2").exists()


@pytest.mark.slow
def test_a_flaky_failure(cli, save_faulty, faulty_ops):
    arguments = save_faulty("sometimes"), "--import", faulty_ops.__file__
    assert "is flaky" in cli("minify", *arguments, "-o", "out").out
    assert result_in(cli.cwd / "out")["ops"] == ["faulty.misbehave.default"]


@pytest.mark.slow
def test_a_hang(cli, save_faulty, faulty_ops):
    arguments = save_faulty("hang"), "--import", faulty_ops.__file__, "--timeout", 10
    cli("minify", *arguments, "-o", "out")
    assert result_in(cli.cwd / "out")["failure"]["kind"] == "timeout"
    assert subprocess.run([sys.executable, cli.cwd / "out/repro.py"]).returncode == 1


@pytest.mark.cuda
def test_on_cuda(mlp, tmp_path):
    program = mlp({1: torch.relu}, 2, device="cuda")
    settings = {"triton.inject_relu_bug_TESTING_ONLY": "accuracy"}
    result = aoti_minifier.minify(program, tmp_path, settings)
    assert (result.failure.kind, result.ops) == ("accuracy", ["aten.relu.default"])


@pytest.mark.cuda
def test_a_cpu_model_on_a_machine_with_a_gpu(cli, mlp):
    torch.export.save(mlp({}, layers=1), cli.cwd / "model.pt2")
    assert "does not fail" in cli("run", "model.pt2").out
