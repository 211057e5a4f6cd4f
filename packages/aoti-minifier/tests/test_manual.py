"""The example of `minify`, and then everything that can be done with its result."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import aoti_minifier

MANUAL = (Path(__file__).parents[1] / "docs/minify.md").read_text()
BUG = "cpp.inject_relu_bug_TESTING_ONLY"


def block(language, text=MANUAL):
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


@pytest.fixture(scope="module")
def out(shared_cli):
    subprocess.run([sys.executable, "-c", block("python")], cwd=shared_cli.cwd, check=True)
    printed = shared_cli(*shlex.split(block("sh"))[1:]).out
    assert re.search(r"Minified from 20 to 1 operator in \d+ queries", printed)
    assert "relu = torch.relu(linear_6)" in printed
    assert not shared_cli.processes()
    return shared_cli.cwd / "out"


def test_the_result(out):
    result = json.loads((out / "result.json").read_text())
    assert (result["format"], result["failure"]["kind"]) == (1, "compile")
    assert result["ops"] == ["aten.relu.default"]
    assert result["needs"]["settings"] == [BUG]
    program = torch.export.load(out / "minified.pt2")
    assert [str(n.target) for n in program.graph.nodes if n.op == "call_function"] == result["ops"]
    names = {"repro.py", "repro_harness.py", "minified.pt2", "issue.md", "result.json", "case.json"}
    assert {path.name for path in out.iterdir()} == names
    assert {path.name for path in out.parent.iterdir()} >= {"model.pt2", "out"}


def test_the_report_has_the_versions_and_a_script(out):
    report = (out / "issue.md").read_text()
    assert torch.__version__ in report
    assert re.search(r"compiler: .*\d+\.\d+", report)
    assert "error: " in report
    assert "warning: " not in report
    assert (out / "result.json").stat().st_size < 50_000
    compile(block("python", report), "issue.md", "exec")


def test_the_same_command_again_changes_nothing(out, shared_cli):
    before = (out / "result.json").read_text()
    again = shared_cli(*shlex.split(block("sh"))[1:], "--json")
    assert json.loads(again.out) == json.loads(before)


def test_another_case_needs_force_and_bad_input_loses_nothing(out, shared_cli):
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert "--force" in shared_cli("minify", "model.pt2", "-o", out, code=2).err
    typo = shared_cli("minify", "model.pt2", "-o", out, "--force", "--config=max_autotun=1", code=2)
    assert typo.err == "error: Inductor has no setting max_autotun; did you mean max_autotune?\n"
    assert "inside" in shared_cli("minify", out / "minified.pt2", "-o", out, "--force", code=2).err
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_once_the_fault_is_gone_run_says_so(out, cli):
    moved = shutil.copytree(out, cli.cwd / "moved")
    repro = moved / "repro.py"
    repro.write_text(repro.read_text().replace('"compile_error",', "None,"))
    assert cli("run", repro, "--invert", code=1).out == "The program does not fail.\n"


def test_a_wrong_result_is_no_failure_without_accuracy(out, cli):
    moved = shutil.copytree(out, cli.cwd / "moved")
    repro = moved / "repro.py"
    repro.write_text(repro.read_text().replace('"compile_error",', '"accuracy",'))
    assert cli("run", moved, code=1).out.startswith("accuracy failure")
    assert cli("run", moved, "--no-accuracy").out == "The program does not fail.\n"


def test_get_args(out):
    state = torch.get_rng_state()
    (x,), kwargs = aoti_minifier.get_args(out)
    assert (x.shape, kwargs) == ((2, 2), {})
    assert torch.equal(torch.get_rng_state(), state)
    assert aoti_minifier.get_args(out.parent / "model.pt2")[0][0].shape == (8, 16)


def test_get_args_as_a_command(out, shared_cli):
    listed = shared_cli("get-args", "model.pt2").out
    assert listed == "args[0]: float32 [8, 16] on cpu, stride [16, 1]\n"


def test_analyze_as_a_command(out, shared_cli):
    first = json.loads(shared_cli("analyze", out, f"--config={BUG}=accuracy", "--json").out)[
        "first"
    ]
    assert (first["op"], first["position"]) == ("aten.relu.default", 1)


def test_workarounds_are_verified_on_the_original(out, shared_cli):
    printed = shared_cli("workaround", out).out
    assert "lowering.make_fallback(torch.ops.aten.relu.default" in printed
    found = json.loads((out / "workarounds.json").read_text())["workarounds"]
    assert [(item["description"], item["verified"]) for item in found] == [
        (f"leave out the setting {BUG}", True),
        ("run aten.relu.default as a fallback", True),
    ]


def test_the_public_names():
    assert sorted(aoti_minifier.__all__) == [
        *("Failure", "InputError", "MinifierError", "Result", "__version__"),
        *("compile_and_package", "get_args", "minify", "verify"),
    ]


def test_the_command_itself_does_not_import_torch():
    code = "import sys, aoti_minifier._cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
