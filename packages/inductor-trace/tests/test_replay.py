"""One graph, compiled again without its program."""

import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import inductor_trace
from inductor_trace._cli import app

from .operators import halve
from .support import cli


def replay(*args):
    """In this process, which has imported torch already."""
    result = CliRunner().invoke(app, ["replay", "--json", *map(str, args)], catch_exceptions=False)
    return json.loads(result.stdout)


def kernels(folder, graph):
    code = (folder / "graphs" / graph.id / "output_code.py").read_text()
    return [call.kernel for call in graph.calls], re.findall(r"'''(.*?)'''", code, re.DOTALL)


def assert_same_kernels(folder, tmp_path):
    for graph in inductor_trace.load(folder).graphs:
        found = replay(folder, graph.id, "-o", tmp_path / "again", "--force")
        assert (found["changes"], found["notes"]) == ([], [])
        (again,) = inductor_trace.load(tmp_path / "again").graphs
        assert (again.cached, again.kind) == (False, graph.kind)
        assert kernels(tmp_path / "again", again) == kernels(folder, graph)


def test_forward_and_backward_give_the_same_kernels_in_a_moved_folder(copy, tmp_path):
    assert_same_kernels(copy, tmp_path)


def test_the_command_needs_neither_the_program_nor_the_cache(copy, tmp_path):
    result = cli("replay", copy, "forward", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"0_0-forward compiled again to the same \d+ kernel calls", result.stdout)
    assert "RUNS CODE" in cli("replay", "--help").stdout


def test_other_settings_show_their_changes_and_the_time(copy):
    found = replay(copy, "forward", "--config", "max_fusion_size=0")
    setting, *rest = found["config"]["changes"]
    assert (found["changes"], setting["after"]) == ([], ["0"])
    assert {change["how"] for change in rest} == {"fused otherwise"}
    assert all(change["lines_after"][0]["code"] for change in rest)
    (time,) = found["config"]["times"]
    assert min(time["before_us"], time["after_us"]) > 0


def test_dynamic_sizes_branches_constants_mutation_and_custom_operators(traced, tmp_path):
    def f(flag, x, counter):
        y = torch.cond(flag, lambda x: x.sin(), lambda x: x.cos(), (x,))
        counter.add_(1)
        return halve(y).view(-1, 2) * torch.tensor([2.0, 3.0]), x[1:].t().softmax(0)

    x = torch.randn(7, 8)[1:]
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(f, fullgraph=True, options={"cpp.simdlen": 0})
    traced(lambda: compiled(torch.tensor(True), x, torch.zeros(3)))
    assert_same_kernels(traced.folder, tmp_path)


def test_real_inputs_are_saved_only_on_request(traced, copy):
    def f(x):
        return x.flatten()[x.long() - 6]

    x = torch.arange(6.0, 10.0).view(2, 2).t()
    traced(lambda: torch.compile(f)(x))
    assert not list(traced.folder.rglob("*.safetensors")) + list(copy.rglob("*.safetensors"))
    assert "did not run on random inputs" in replay(traced.folder, "0_0")["notes"][0]
    traced(lambda: torch.compile(f)(x), save_inputs=True)
    (file,) = traced.folder.rglob("*.safetensors")
    assert torch.equal(load_file(file)["0"], x)
    assert replay(traced.folder, "0_0")["notes"] == []
    assert "real input tensors" in cli("pack", traced.folder).stderr


def test_an_imported_trace_needs_trust(training, tmp_path):
    cli("import", training.log, "-o", tmp_path / "log")
    result = cli("replay", tmp_path / "log", "forward")
    assert (result.returncode, "--trust" in result.stderr) == (2, True)
    assert replay(tmp_path / "log", "forward", "--trust")["changes"] == []


def test_other_kernels_than_the_stored_ones_are_a_failure(copy):
    file = copy / "graphs/0_0-forward/fx_graph_readable.py"
    file.write_text(file.read_text().replace("aten.erf.", "aten.sin."))
    assert {change["detail"] for change in replay(copy, "forward")["changes"]} == {"erf -> sin"}
    file.write_text(file.read_text().replace("aten.sin.", "nowhere.sin."))
    with pytest.raises(inductor_trace.TraceError, match=r"nowhere\.sin.*--import"):
        replay(copy, "forward")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["nothing"], "the trace has 0_0-forward, 0_0-backward"),
        (["0_0"], "matches several graphs"),
        (["forward", "--config", "max_fusion_sise=1"], "did you mean max_fusion_size"),
        (["forward", "--config", "max_fusion_size"], "KEY=VALUE"),
        (["forward", "--config", "max_fusion_size=many"], "takes a value like"),
        (["forward", "--import", "no_such_module"], "cannot import no_such_module"),
        (["forward", "--import", "no_such.py"], "there is no such file"),
    ],
)
def test_bad_arguments(training, args, words):
    with pytest.raises(inductor_trace.TraceError, match=words):
        replay(training.folder, *args)


def test_a_file_that_defines_an_operator_is_imported(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "own_sine.py").write_text(
        "import torch\n"
        "torch.library.define('own_sine::sin', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('own_sine::sin', 'CompositeExplicitAutograd', torch.sin)\n"
    )
    file = copy / "graphs/0_0-forward/fx_graph_readable.py"
    file.write_text(file.read_text().replace("aten.erf.", "own_sine.sin."))
    assert "own_sine" in str(replay(copy, "forward", "--import", tmp_path / "own_sine.py"))
