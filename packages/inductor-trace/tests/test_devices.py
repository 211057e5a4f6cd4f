"""Accelerators of any name. What cannot be measured on one is said, and never given as 0."""

import pytest
import torch
from torch import nn

import inductor_trace
from inductor_trace._parsing.kernel_calls import kernel_called, library_operator
from inductor_trace._recording.timing import tally

each_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)],
)


def training(device):
    def program():
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)).to(device)
        step = torch.compile(model, backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters())
        for rows in (4, 4, 4, 6, 6, 6):
            step(torch.ones(rows, 8, device=device)).sum().backward()
            optimizer.step()

    return program


@each_device
def test_compiles_and_the_account_of_time(traced, device):
    trace = traced(training(device), profile=True)
    assert len(trace.compiles) == 2
    assert all(trace.run_time.parts[part] > 0 for part in ("compile", "optimizer"))


@pytest.mark.fake_npu
def test_memory_that_the_profiler_cannot_see_is_named(traced):
    weights = nn.Linear(8, 8).to("npu")
    trace = traced(lambda: weights(torch.ones(8, device="npu")), complete=False, memory=True)
    assert [gap.reason for gap in trace.gaps] == ["torch's profiler saw no allocation on npu:0"]


@each_device
def test_tuning_rejects_a_wrong_candidate_and_reports_no_false_peak(device):
    model, x = nn.Linear(8, 64).to(device).eval(), torch.ones(256, 8, device=device)
    wrong = "model.register_forward_hook(lambda module, inputs, output: output * 2)"
    result = inductor_trace.tune(model, [x], candidates={"wrong": wrong}, k="eager")
    eager, wrong = result.candidates
    assert eager.correct and eager.call_us > 0
    assert eager.peak_bytes is None or eager.peak_bytes >= model(x).nbytes
    assert "output 0 differs" in wrong.problem


def test_a_device_that_the_profiler_cannot_time_gets_no_times(traced, monkeypatch):
    def on_mps(self, *args, plain=tally.Tally.__init__):
        plain(self, *args)
        self.devices = ["mps"] * len(self.devices)

    def program():
        compiled = torch.compile(torch.mm)
        for _ in range(3):
            compiled(torch.ones(4, 4), torch.ones(4, 4))

    monkeypatch.setattr(tally.Tally, "__init__", on_mps)
    trace = traced(program, complete=False, profile=True)
    assert [call.time_us for call in trace.graphs[0].calls] == [None]
    assert [gap.reason for gap in trace.gaps] == [
        "torch's profiler gives no times for kernels on mps"
    ]


@pytest.mark.parametrize("device", ["cuda", "xpu", "npu"])
def test_library_calls_in_a_cpp_wrapper(device):
    callee = f"aoti_torch_{device}_addmm_out"
    assert (kernel_called(callee), library_operator(callee)) == ((callee, "extern"), "addmm")
