"""One training step, traced through the command line: cold, warm, and after its lines move."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import inductor_trace

from .support import cli, launches, line_of, tag, tags

FILES = {
    "fx_graph_pre_grad.py": "class GraphModule",
    "fx_graph_readable.py": "aten.mm",
    "fx_graph_transformed.py": "aten.mm",
    "fx_graph_runnable.py": "class Repro",
    "ir_pre_fusion.txt": "SchedulerNode",
    "ir_post_fusion.txt": "SchedulerNode",
    "output_code.py": "extern_kernels.mm",
    "inductor_provenance_tracking_node_mappings.json": "cppCodeToPost",
}


def read(folder, graph, name):
    return (folder / "graphs" / graph.id / name).read_text()


def test_a_forward_and_a_backward_graph_with_nothing_missing(training):
    trace = training.trace
    assert [(graph.kind, graph.cached) for graph in trace.graphs] == [
        ("forward", False),
        ("backward", False),
    ]
    assert (trace.gaps, trace.graph_breaks, trace.recompiles, trace.failures) == ((), (), (), ())
    assert trace.exit_code == 0


@pytest.mark.parametrize(("name", "content"), FILES.items())
def test_each_graph_has_the_known_files(training, name, content):
    for graph in training.trace.graphs:
        assert content in read(training.folder, graph, name)


def test_the_three_logs(training):
    forward = training.trace.graphs[0]
    assert "[torch._dynamo." in read(training.folder, forward, "dynamo.log")
    assert "[torch._functorch." in read(training.folder, forward, "aot_autograd.log")
    assert "lowering %mm" in read(training.folder, forward, "inductor.log")


def test_every_launch_in_the_code_is_a_call(training):
    for graph in training.trace.graphs:
        code = read(training.folder, graph, graph.code_file)
        assert [call.code_line for call in graph.calls] == launches(code)
        for call in graph.calls:
            assert f"{call.kernel}(" in code.split("\n")[call.code_line - 1]


def test_forward_calls_have_their_own_lines_and_modules(training):
    forward = training.trace.graphs[0]
    found = [(tags(call)[0], call.sources[0].module) for call in forward.calls]
    assert found[:7] == [
        ("up", "blocks.0.up"),
        ("gate", "blocks.0"),
        ("down", "blocks.0.down"),
        ("squash", "blocks.0"),
        ("up", "blocks.1.up"),
        ("gate", "blocks.1"),
        ("down", "blocks.1.down"),
    ]
    assert all(len(call.sources) == 1 for call in forward.calls[:7])
    assert tags(forward.calls[7]) == ["loss", "squash", "scale"]
    assert forward.root_module == "Model"


def test_backward_calls_have_the_lines_of_their_forward(training):
    backward = training.trace.graphs[1]
    products = [(tags(c), c.sources[0].module) for c in backward.calls if c.kind == "extern"]
    assert sorted(products) == sorted(
        [(["down"], "blocks.1.down"), (["up"], "blocks.1.up"), (["down"], "blocks.0.down")] * 2
        + [(["up"], "blocks.0.up")]
    )
    generated = [call for call in backward.calls if call.kind == "cpp"]
    assert set(tags(generated[0])) == {"loss", "scale", "squash"}
    assert [(tags(call), call.sources[0].module) for call in generated[1:]] == [
        (["gate"], "blocks.1"),
        (["squash"], "blocks.0"),
        (["gate"], "blocks.0"),
    ]


def test_from_a_line_to_its_calls_also_through_a_caller(training):
    trace = training.trace
    own = trace.calls_at("train.py", line_of(training.script, "gate"))
    assert [graph.kind for graph, _ in own] == ["forward"] * 2 + ["backward"] * 2
    below = trace.calls_at(str(training.script), line_of(training.script, "block"))
    assert len(below) == sum(len(graph.calls) for graph in trace.graphs)
    assert trace.calls_at("rain.py", line_of(training.script, "gate")) == []


def test_provenance_joins_pre_grad_nodes_to_kernels_in_both_directions(training):
    for graph in training.trace.graphs:
        maps = json.loads(read(training.folder, graph, list(FILES)[-1]))
        number, call = next((n, c) for n, c in enumerate(graph.calls, 1) if tags(c) == ["gate"])
        key = f"{call.kernel}:{number}"
        (before,) = {pre for post in maps["cppCodeToPost"][key] for pre in maps["postToPre"][post]}
        assert re.search(
            rf"\b{before}: .*\.erf\(\)", read(training.folder, graph, "fx_graph_pre_grad.py")
        )
        assert any(key in maps["postToCppCode"].get(post, ()) for post in maps["preToPost"][before])


def test_times_leave_out_the_first_run_and_costs_are_exact(training):
    calls = [call for graph in training.trace.graphs for call in graph.calls]
    assert all(call.runs == 3 and call.time_us > 0 for call in calls)
    up, gate = calls[:2]
    assert (up.flops, up.bytes) == (2 * 256 * 128 * 512, 4 * (256 * 128 + 128 * 512 + 256 * 512))
    assert (gate.flops, gate.bytes) == (256 * 512, 2 * 4 * 256 * 512)
    assert up.peaks == gate.peaks is not None
    assert 0 < gate.quick_us <= gate.time_us
    assert [replace(call, peaks=None).bound for call in (up, gate)] == ["compute", "memory"]
    assert gate.gb_per_s == pytest.approx(gate.bytes / gate.time_us / 1000)


def test_every_call_has_a_reason_for_not_joining_the_one_before(training):
    for graph in training.trace.graphs:
        pairs = {(pair.first, pair.second) for pair in graph.unfused}
        assert {(n, n + 1) for n in range(len(graph.calls) - 1)} <= pairs
    first = training.trace.graphs[0].unfused[0]
    assert (tag(first.first_source), tag(first.second_source)) == ("up", "gate")
    assert (first.cause, first.bytes) == ("library call", 4 * 256 * 512)


def test_compile_time_has_its_phases(training):
    (compile,) = training.trace.compiles
    assert (compile.module, compile.function) == ("Model", "forward")
    wanted = {
        "Dynamo tracing",
        "AOTAutograd",
        "lowering",
        "scheduling and fusion",
        "building kernels",
    }
    assert wanted <= {phase for phase, seconds in compile.phases.items() if seconds > 0}


def test_results_and_generated_code_are_those_of_an_untraced_run(training, tmp_path):
    env = {
        "TORCH_COMPILE_DEBUG": "1",
        "INDUCTOR_PROVENANCE": "0",
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    }
    command = [sys.executable, training.script]
    plain = subprocess.run(
        command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
    )
    assert plain.stdout == training.output
    untraced = {path.read_text() for path in tmp_path.rglob("output_code.py")}
    assert untraced == {read(training.folder, g, "output_code.py") for g in training.trace.graphs}


def answers(trace, shift=0):
    return [
        (
            graph.id,
            [(c.kernel, c.bytes, c.runs, c.nodes, c.modules) for c in graph.calls],
            [[(s.line - shift, s.module, s.share) for s in call.sources] for call in graph.calls],
            [(u.first, u.second, u.reason, u.first_source.line - shift) for u in graph.unfused],
        )
        for graph in trace.graphs
    ]


def test_a_warm_cache_gives_the_same_answer(training, tmp_path):
    result = cli("run", "-o", tmp_path, "--profile", training.script)
    warm = inductor_trace.load(tmp_path)
    assert result.stdout == training.output
    assert [graph.cached for graph in warm.graphs] == [True, True]
    assert (answers(warm), warm.gaps) == (answers(training.trace), ())
    for graph in warm.graphs:
        for name in FILES:
            assert read(tmp_path, graph, name) == read(training.folder, graph, name)


def test_moved_lines_are_reported_where_they_are_now(training, tmp_path):
    """The edited file is also saved as a Windows editor would."""
    script = Path(shutil.copy(training.script, tmp_path))
    cli("run", "-o", tmp_path / "before", script)
    script.write_bytes(("# é\n\n\n" + script.read_text()).replace("\n", "\r\n").encode("utf-8-sig"))
    cli("run", "-o", tmp_path / "after", "--profile", script)
    after = inductor_trace.load(tmp_path / "after")
    assert answers(after, shift=3) == answers(training.trace)
    gate = line_of(training.script, "gate") + 3
    assert f"train.py:{gate} in forward, code: gated" in read(
        tmp_path / "after", after.graphs[0], "fx_graph_transformed.py"
    )
    assert (
        "gated = wide.erf()" in cli("show", tmp_path / "after", "--line", f"train.py:{gate}").stdout
    )
