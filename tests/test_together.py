"""One package used on another."""

import copy
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import aot_utils
import inductor_trace
import npugraph_backend
import regional_inductor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.linear(x).tanh()


def run(folder, command):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(shlex.split(command), cwd=folder, env=env, capture_output=True, text=True)


@pytest.fixture
def model():
    torch.compiler.reset()
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(6)))


def test_a_trace_of_a_regional_model_shows_each_region_once_with_its_calls(model, tmp_path):
    x = torch.randn(4, 16, requires_grad=True)
    with inductor_trace.record(tmp_path, profile=True, skip=["report"]):
        regional_inductor.compile(model)
        for _ in range(2):
            model(x).sum().backward()
    trace = inductor_trace.load(tmp_path)
    assert [(graph.kind, graph.runs) for graph in trace.graphs] == [
        ("forward", 11),
        ("backward", 11),
    ]
    places = {(s.file, s.line) for g in trace.graphs for call in g.calls for s in call.sources}
    assert places == {(__file__, Block.forward.__code__.co_firstlineno + 1)}
    assert (trace.gaps, trace.graph_breaks, trace.recompiles) == ((), (), ())


def test_a_trace_times_every_call_of_a_region_in_inference(model, tmp_path):
    with inductor_trace.record(tmp_path, profile=True, skip=["report"]), torch.no_grad():
        regional_inductor.compile(model)
        for _ in range(5):
            model(torch.ones(4, 16))
    trace = inductor_trace.load(tmp_path)
    (graph,) = trace.graphs
    assert [(call.runs, call.time_us > 0) for call in graph.calls] == [(29, True)] * 2
    assert trace.gaps == ()


def test_regional_blocks_run_on_npugraph(model):
    eager = copy.deepcopy(model)
    npugraph_backend.reset()
    regional_inductor.compile(model, backend="npugraph", options={"strict": True})
    for _ in range(3):
        x = torch.randn(4, 16, requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(m(x).sum(), [x, *m.parameters()]) for m in (model, eager)
        )
        torch.testing.assert_close(ours, theirs)
    (group,) = regional_inductor.report(model).groups
    assert (len(group.compiles), group.compiled_calls) == (1, 18)
    graphs = npugraph_backend.report().graphs
    assert [(graph.replays >= 12, graph.unrecorded_calls) for graph in graphs] == [(True, 0)] * 2


def test_a_failed_compile_in_a_trace_tells_how_to_minify_it(tmp_path):
    (tmp_path / "my train.py").write_text(
        "import torch\n"
        "bug = {'cpp.inject_relu_bug_TESTING_ONLY': 'compile_error'}\n"
        "torch.compile(lambda x: x.relu() + 1, options=bug)(torch.ones(4))\n"
    )
    printed = run(tmp_path, "inductor-trace run -o trace 'my train.py'").stderr
    (finding,) = json.loads(run(tmp_path, "inductor-trace show trace --json").stdout)["findings"]
    assert finding["remedy"] in printed
    assert run(tmp_path, finding["remedy"].partition(": ")[2]).returncode == 1
    (found,) = json.loads((tmp_path / "repro/diagnosis.json").read_text())["findings"]
    assert (found["kind"], found["ops"]) == ("compile", ["aten.relu.default"])


WRONG_GELU = """
import torch, aot_utils

aten = torch.ops.aten

def compiler(gm, inputs):
    for node in gm.graph.find_nodes(op="call_function", target=aten.gelu.default):
        node.target = aten.silu.default
    gm.recompile()
    return gm

backend = aot_utils.make_backend(compiler, supported={aten.gelu.default})
"""


def test_the_checkers_command_shrinks_a_wrong_model_and_the_repro_follows_a_fix(tmp_path):
    (tmp_path / "mine.py").write_text(WRONG_GELU)
    printed = run(tmp_path, "aot-utils check mine.py:backend --models -k encoder.inference -o out")
    assert run(tmp_path, re.search("to shrink it: (.*)", printed.stdout)[1]).returncode == 1
    folder = tmp_path / "out/scripts/models.encoder.inference"
    (found,) = json.loads((folder / "diagnosis.json").read_text())["findings"]
    assert found["ops"] == ["aten.gelu.default"]
    assert run(folder, f"python {found['repro']}").returncode == 1
    (tmp_path / "mine.py").write_text(WRONG_GELU.replace("aten.silu.default", "node.target"))
    assert run(folder, f"python {found['repro']}").returncode == 0


@pytest.mark.parametrize("words", ["outputs.", pytest.param(None, marks=pytest.mark.slow)])
def test_the_regional_backend_passes_the_checker(words):
    # Without a mark the backend would run everything in eager, so this one marks the whole graph.
    backend = f"{Path(__file__).parent.parent}/tools/bench/backends.py:one_region"
    report = aot_utils.check_backend(backend, k=words, timeout=600)
    assert report.counts == {"pass": len(report.checks)}, report
