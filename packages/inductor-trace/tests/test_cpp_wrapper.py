"""AOTInductor, and `torch.compile` with a C++ wrapper."""

import re

import pytest
import torch
from torch import nn

from inductor_trace._importing.code import call_sites

from .operators import halve
from .support import tag, tags


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 64)

    def forward(self, x):
        y = self.layer(x)  # @layer
        y = halve(y)  # @custom
        return y.relu()  # @relu


def package(model, x, path, **configs):
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    return torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=configs
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_aotinductor_calls_are_mapped_and_timed(traced, tmp_path, device):
    model, x = Net().to(device), torch.randn(100, 32, device=device)

    def run():
        loaded = torch._inductor.aoti_load_package(
            package(model, x[:8].clone(), tmp_path / "m.pt2")
        )
        for _ in range(4):
            torch.testing.assert_close(loaded(x), model(x))

    trace = traced(run, profile=True)
    (graph,) = trace.graphs
    assert (graph.aot, graph.kind, graph.code_file) == (True, "inference", "output_code.cpp")
    assert [tags(call) for call in graph.calls] == [["layer"], ["custom"], ["relu"]]
    assert graph.calls[0].sources[0].module == "layer"
    assert graph.calls[1].kernel == "torch.ops.trace_tests.halve.default"
    folder = traced.folder / "graphs" / graph.id
    code = (folder / graph.code_file).read_text().split("\n")
    assert all(call.kernel in code[call.code_line - 1] for call in graph.calls[::2])
    # As `import` finds them, in code that has no profiler ranges.
    plain = re.sub(r"AtenRecordFunctionHandle .*?&trace_range_\d+\); ", "", "\n".join(code))
    assert [site.line for site in call_sites(plain)] == [call.code_line for call in graph.calls]
    assert [(call.runs, call.time_us > 0) for call in graph.calls] == [(3, True)] * 3
    assert graph.calls[2].bytes == 2 * 4 * 100 * 64
    assert "aten.linear" in (folder / "fx_graph_pre_grad.py").read_text()
    assert trace.compiles[-1].phases["building kernels"] > 0


def test_a_failed_aotinductor_compile_names_the_kernels_line(traced, tmp_path):
    def run():
        fault = {"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}
        with pytest.raises(Exception, match=r"C\+\+ compile error"):
            package(Net(), torch.randn(8, 32), tmp_path / "m.pt2", **fault)

    trace = traced(run)
    (failure,) = trace.failures
    assert (failure.error, tag(failure)) == ("CppCompileError", "relu")
    code = (traced.folder / "graphs" / trace.graphs[0].id / "output_code.cpp").read_text()
    assert "trace_range" not in code and "inductor-trace" not in code


@pytest.mark.slow
def test_a_cpp_wrapper_under_torch_compile(traced):
    model, x = Net().requires_grad_(False), torch.randn(8, 32)

    def run():
        compiled = torch.compile(model, options={"cpp_wrapper": True})
        for _ in range(3):
            torch.testing.assert_close(compiled(x), model(x))

    for cached in (False, True):
        (graph,) = traced(run, profile=True).graphs
        assert graph.cached == cached
        assert [(tags(c), c.runs) for c in graph.calls] == [
            ([t], 2) for t in ("layer", "custom", "relu")
        ]
