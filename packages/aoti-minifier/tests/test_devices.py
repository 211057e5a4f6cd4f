"""The minifier on an accelerator, whatever it is called."""

import pytest
import torch
from torch import nn

import aoti_minifier
from aoti_minifier._torch import harness

from . import faulty_backends

each_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)],
)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def with_dropout(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.5)).to(device)
    return model, torch.randn(4, 8, device=device)


@each_device
def test_dropout_is_no_fault_and_hides_none(device):
    model, x = with_dropout(device)
    before = torch.get_device_module(device).get_rng_state()
    checked = aoti_minifier.verify(torch.compile(model, backend="aot_eager"), x)
    assert "1 of 1 call" in checked and "fixed" in checked
    assert torch.equal(torch.get_device_module(device).get_rng_state(), before)
    with pytest.raises(AssertionError, match="the gradient of"):
        aoti_minifier.verify(torch.compile(model, backend=faulty_backends.wrong_gradient), x)


@each_device
def test_a_saved_program_with_dropout_is_not_blamed(device):
    model, x = with_dropout(device)
    report = harness.attempt(lambda: torch.export.export(model, (x,)), {}, "aot_eager")
    assert report is None or report.kind in ("explained", "inconclusive"), report


@each_device
def test_a_fault_is_minified(mlp, tmp_path, device):
    target = f"{faulty_backends.__file__}:refusing"
    result = aoti_minifier.minify(mlp({}, 1, device=device), tmp_path, target=target)
    assert (result.failure.kind, result.ops) == ("compile", ["aten.tanh.default"])
    assert torch.get_device_module(device).get_device_name() in (tmp_path / "issue.md").read_text()


@pytest.mark.fake_npu
@pytest.mark.parametrize("target", ["inductor", "aoti"])
def test_a_device_without_a_code_generator_is_no_finding(mlp, target):
    report = harness.attempt(lambda: mlp({}, 1, device="npu"), {}, target)
    assert (report.kind, report.message) == (
        "environment",
        "Inductor has no code generator for the device npu",
    )


@each_device
def test_a_cpu_script_beside_an_accelerator_has_each_call_checked(cli, device):
    (cli.cwd / "script.py").write_text(
        "import torch\n"
        "function = torch.compile(lambda x: x.sin(), backend='eager')\n"
        "for size in range(3):\n"
        "    function(torch.full([2], size + 0.5))\n"
    )
    assert "eager mode: 3 calls" in cli("diagnose", "-o", "out", "script.py").out


@each_device
def test_a_cpu_model_beside_an_accelerator_runs_in_forks(cli, mlp, device):
    torch.export.save(mlp({}, layers=1), cli.cwd / "model.pt2")
    assert "does not fail" in cli("run", "model.pt2", "--target", "aot_eager").out
