"""Graph breaks, recompiles and failed compiles, each with its reason and the user's line."""

import re

import pytest
import torch

from .support import cli, tag


def eager(function, **settings):
    return torch.compile(function, backend="eager", **settings)


def test_a_break_in_a_helper_is_listed_once(traced):
    def helper(x):
        x = x + 1
        print(end="")  # @print
        return x * 2

    trace = traced(lambda: eager(lambda x: helper(x.sin()).cos())(torch.ones(2)))
    (found,) = trace.graph_breaks
    assert (tag(found), found.runs_eager) == ("print", False)
    assert "print" in found.reason and "\n" not in found.reason
    assert (trace.failures, trace.recompiles, trace.graphs) == ((), (), ())
    assert "No graph reached Inductor" in cli("show", traced.folder).stdout


def test_a_break_in_a_loop_is_not_a_failure_but_runs_eager(traced):
    def f(x):
        for _ in range(2):
            if x.sum() > 0:  # @branch
                x = x + 1
        return x

    trace = traced(lambda: eager(f)(torch.ones(2)))
    (found,) = trace.graph_breaks
    assert (tag(found), found.runs_eager, trace.failures) == ("branch", True, ())
    assert "Data-dependent" in found.reason


def test_recompiles_and_their_limit(traced):
    def f(x, name):
        return x * len(name.upper())  # @guard

    def run():
        compiled = eager(f)
        compiled(torch.ones(2), "a")
        compiled(torch.ones(3), "a")  # @caller
        compiled(torch.ones(3), "b")  # @other
        compiled(torch.ones(3), "c")

    with torch._dynamo.config.patch(recompile_limit=3):
        trace = traced(run)
    size, value, last = trace.recompiles
    assert (size.function, tag(size)) == ("f", "caller")
    assert "size mismatch" in size.reason
    assert value.reason == "name == 'a'"
    assert tag(value) in ("guard", "other")
    assert [recompile.hit_limit for recompile in trace.recompiles] == [False, False, True]
    assert len(last.guards) == 3
    assert (trace.failures, trace.graph_breaks) == ((), ())
    shown = cli("show", traced.folder).stdout
    assert re.search(
        r"1\. f recompiled 1 time \(.*\) and hit the recompile limit.*\n +name ==", shown
    )
    assert re.search(r"2\. f recompiled 1 time .*\n +tensor 'x' size mismatch", shown)


def test_ids_stay_distinct_after_a_reset(traced):
    def run():
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(lambda x: x @ x)(torch.ones(16, 16))

    trace = traced(run)
    assert [graph.id for graph in trace.graphs] == ["0_0-inference", "0_0.2-inference"]
    assert trace.recompiles == ()


def failing(traced, compiled, match):
    def run():
        with pytest.raises(Exception, match=match):
            compiled(torch.ones(4))

    trace = traced(run)
    (failure,) = trace.failures
    return trace, failure


def test_a_break_under_fullgraph_is_a_failure(traced):
    def f(x):
        print(end="")  # @print
        return x + 1

    _, failure = failing(traced, eager(f, fullgraph=True), "print")
    assert (tag(failure), failure.error) == ("print", "Unsupported")


def test_a_shape_error(traced):
    def f(x):
        return x @ torch.ones(5, 5)  # @wrong

    _, failure = failing(traced, eager(f), "reduction dim")
    assert tag(failure) == "wrong"
    assert "reduction dim" in failure.reason


def test_a_backend_that_raises(traced):
    def backend(gm, inputs):
        raise ValueError("no such device")

    def f(x):  # @function
        return x + 1

    _, failure = failing(traced, torch.compile(f, backend=backend), "no such device")
    assert "ValueError: no such device" in failure.reason
    assert failure.file == __file__


def test_a_kernel_that_does_not_build_names_its_line_and_keeps_its_graph(traced):
    def f(x):
        y = x.sin().sort().values
        return y.relu()  # @relu

    options = {"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}
    trace, failure = failing(traced, torch.compile(f, options=options), "compile error")
    assert (tag(failure), failure.error) == ("relu", "CppCompileError")
    (graph,) = trace.graphs
    assert graph.failed
    assert (traced.folder / "graphs" / graph.id / "fx_graph_runnable.py").exists()
    assert "1. Compile failed" in cli("show", traced.folder).stdout


def test_a_node_that_cannot_be_lowered_names_its_line(traced, monkeypatch):
    from torch._inductor.lowering import lowerings

    def refuse(*args):
        raise ValueError("no lowering today")

    def f(x):
        y = x.erf()  # @erf
        return y + 1

    monkeypatch.setitem(lowerings, torch.ops.aten.erf.default, refuse)
    _, failure = failing(traced, torch.compile(f), "no lowering today")
    assert tag(failure) == "erf"
    assert "no lowering today" in failure.reason
