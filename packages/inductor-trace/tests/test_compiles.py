"""Small functions whose right lines, costs and fusion reasons are known."""

import importlib.util
import json
import math
import pstats
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch._inductor.test_operators
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from inductor_trace._importing.code import call_sites
from inductor_trace._recording.inductor import costs

from .operators import halve
from .support import launches, tag, tags


def code_of(traced, graph):
    return (traced.folder / "graphs" / graph.id / graph.code_file).read_text()


def calls_by_tag(graph):
    return {tags(call)[0]: call for call in graph.calls}


def test_fusion_reasons_name_both_lines(traced):
    def f(a, b, c, index, d):
        total = a.sin().sum()  # @total
        spread = a.cos() / total  # @spread
        table = b.cumsum(0)  # @scan
        picked = table[index]  # @picked
        zeros = c.exp()  # @base
        zeros = zeros.index_add(0, index, d)  # @scatter
        return spread, picked, zeros

    inputs = *torch.randn(3, 64, 64), torch.randint(64, (8,)), torch.randn(8, 64)
    (graph,) = traced(lambda: torch.compile(f)(*inputs)).graphs
    reasons = {(tag(u.first_source), tag(u.second_source)): u for u in graph.unfused}
    assert reasons["total", "spread"].cause == "reduction"
    assert "aten.sum" in reasons["total", "spread"].reason
    assert reasons["scan", "picked"].cause == "library call"
    assert reasons["base", "scatter"].cause == "in place"
    assert reasons["base", "scatter"].bytes == 64 * 64 * 4
    assert "unknown" not in {pair.cause for pair in graph.unfused}


@pytest.mark.parametrize(
    ("use", "cause", "words"),
    [
        (lambda y: y.flip(0) + y, "indexing", "another order"),
        (lambda y: y[3:9] * 2, "indexing", "slice"),
        (lambda y: y[torch.arange(64) * 7 % 64 * (y[0] > 0)] * 2, "indexing", "index tensor"),
    ],
    ids=["flip", "slice", "gather"],
)
def test_reading_at_other_positions_is_told_apart(traced, use, cause, words):
    def f(x):
        y = torch.ops._inductor_test.realize(x.sin())
        return y, use(y)

    (graph,) = traced(lambda: torch.compile(f)(torch.randn(64, 64))).graphs
    (pair,) = graph.unfused
    assert pair.cause == cause
    assert words in pair.reason


def test_a_product_fused_with_an_addition_is_credited_to_the_product(traced):
    def f(x, w, b):
        y = x @ w  # @product
        return y + b  # @addition

    (graph,) = traced(lambda: torch.compile(f)(*torch.randn(3, 64, 64))).graphs
    (call,) = graph.calls
    assert (call.kernel, tags(call)) == ("extern_kernels.addmm", ["product", "addition"])
    assert sum(source.share for source in call.sources) == pytest.approx(1)


def test_fused_attention_lists_the_lines_it_replaced(traced):
    def f(q, k, v):
        scores = torch.matmul(q, k.transpose(-2, -1))  # @scores
        weights = scores.div(math.sqrt(k.shape[-1])).softmax(dim=-1)  # @softmax
        return weights.matmul(v)  # @mix

    inputs = [torch.randn(2, 4, 16, 32) for _ in range(3)]
    (graph,) = traced(lambda: torch.compile(f)(*inputs)).graphs
    (call,) = graph.calls
    assert "scaled_dot_product" in call.kernel
    assert set(tags(call)) == {"scores", "softmax", "mix"}
    assert call.flops == 2 * 2 * (2 * 4 * 16 * 16 * 32)


def test_each_node_is_in_the_call_that_computes_it(traced):
    def f(x, weight):
        return F.layer_norm(x, (64,)) @ weight, (x != 1).cumsum(-1), (x + 1).sort()

    [graph] = traced(lambda: torch.compile(f)(torch.randn(8, 64), torch.randn(64, 4))).graphs
    kinds = {
        node.op: {call.kind for call in graph.calls if node.name in call.nodes}
        for node in graph.nodes
    }
    assert kinds["aten.rsqrt"] == kinds["aten.ne"] == {"cpp"}
    assert kinds["aten.cumsum"] == kinds["aten.sort"] == {"fallback"}


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_scatter_does_not_move_its_whole_table(traced, deterministic, request):
    def f(table, other, index, rows):
        table.index_put_((index,), rows.sin(), accumulate=True)
        other[index] = rows.cos()

    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic)
    tables, rows = [torch.zeros(10_000, 16) for _ in range(2)], torch.ones(4, 16)
    [graph] = traced(lambda: torch.compile(f)(*tables, torch.arange(4), rows)).graphs
    assert 4 * rows.nbytes <= sum(call.bytes for call in graph.calls) <= 12 * rows.nbytes


def test_frozen_weights(traced):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(4, 8, 3), nn.Linear(8 * 6 * 6, 32)

        def forward(self, x):
            x = self.conv(x)  # @conv
            x = x.relu()  # @relu
            return self.head(x.flatten(1))  # @head

    def run():
        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            torch.compile(Net().eval())(torch.randn(2, 4, 8, 8))

    (graph,) = traced(run).graphs
    conv, head = [call for call in graph.calls if call.kind != "cpp"]
    assert (tags(conv)[0], conv.sources[0].module) == ("conv", "conv")
    assert (tags(head), head.flops) == (["head"], 2 * 2 * 288 * 32)
    assert "relu" in {name for call in graph.calls for name in tags(call)}


def test_a_call_without_a_formula_gets_no_flops():
    shapes = [[2, 8], [4, 8]], [[2, 4]], ()
    assert costs._formula("mkl._mkl_linear", *shapes) == 2 * 2 * 4 * 8
    assert costs._formula("aten._trilinear", *shapes) is None
    template = SimpleNamespace(is_extern=lambda: False, is_template=lambda: True)
    assert costs.flops(template, SimpleNamespace(target=flex_attention)) is None


def test_flops_of_library_calls_agree_with_torchs_counter(traced):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, groups=2), nn.ConvTranspose2d(8, 6, 3, stride=2))
    x, other = torch.randn(2, 4, 9, 9), torch.randn(2, 6, 15, 7)

    def f(x):
        return (model(x) @ other).sum()

    with FlopCounterMode(display=False) as counter:
        f(x)
    forward, backward = traced(lambda: torch.compile(f)(x).backward()).graphs
    library = [[c.flops for c in g.calls if c.kind != "cpp"] for g in (forward, backward)]
    assert sum(library[0]) == counter.get_total_flops()
    # One product for each gradient: the first layer's input and `other` need none.
    first, second, product = library[0]
    assert library[1] == [product, 2 * second, first]


def test_dynamic_shapes_count_the_sizes_that_ran(traced):
    def f(x, w):
        return (x @ w).sin()

    def run():
        compiled = torch.compile(f, dynamic=True)
        for rows in (5, 100, 300):
            compiled(torch.randn(rows, 16), torch.randn(16, 32))

    (graph,) = traced(run, profile=True).graphs
    product, sine = graph.calls
    assert (product.runs, product.flops) == (2, 2 * 200 * 16 * 32)
    assert sine.bytes == 2 * 4 * 200 * 32


def test_branches_custom_operators_mutation_and_sizes_that_depend_on_data(traced):
    def yes(x):
        return x.sin()  # @yes

    def no(x):
        return x.cos()  # @no

    def f(flag, x, counter):
        y = torch.cond(flag, yes, no, (x,))
        y = halve(y)  # @custom
        counter.add_(1)  # @count
        found = y.nonzero()  # @nonzero
        return found * 2  # @unbacked

    def run():
        compiled = torch.compile(f, fullgraph=True)
        for flag in (True, True, True, False, False):
            compiled(torch.tensor(flag), torch.randn(32), torch.zeros(3))

    (graph,) = traced(run, profile=True).graphs
    calls = calls_by_tag(graph)
    assert [call.code_line for call in graph.calls] == launches(code_of(traced, graph))
    assert (calls["yes"].runs, calls["no"].runs, calls["custom"].runs) == (2, 1, 4)
    assert calls["custom"].kernel == "torch.ops.trace_tests.halve.default"
    assert (calls["custom"].kind, calls["custom"].flops) == ("fallback", None)
    assert "count" in {name for call in graph.calls for name in tags(call)}
    last = next(call for call in graph.calls if "unbacked" in tags(call))
    assert (last.bytes, last.bound) == (None, None)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3  # @cube

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0].square()  # @slope


def test_checkpointing_and_a_custom_backward(traced):
    def block(x, w):
        y = x @ w  # @inner
        return y.erf()  # @erf

    def f(x, w):
        y = checkpoint(block, x, w, use_reentrant=False)
        return Cube.apply(y @ w)  # @outer

    x, w = torch.randn(32, 32), torch.randn(32, 32, requires_grad=True)
    _, backward = traced(lambda: torch.compile(f, fullgraph=True)(x, w).sum().backward()).graphs
    products = sorted(tags(call)[0] for call in backward.calls if call.kind == "extern")
    assert products == ["inner", "inner", "outer", "outer"]
    generated = {name for call in backward.calls if call.kind == "cpp" for name in tags(call)}
    assert "erf" in generated
    assert generated & {"slope", "outer"}


def test_a_model_made_only_of_torchs_modules_gets_the_line_that_calls_it(traced):
    model = nn.Sequential(nn.Linear(16, 16), nn.Sigmoid()).requires_grad_(False)

    def first():
        torch.compile(model)(torch.ones(4, 16))  # @first

    def second():
        torch.compile(model)(torch.ones(4, 16))  # @second

    for run in (first, second):
        (graph,) = traced(run).graphs
        assert graph.cached == (run is second)
        assert [call.sources[0].module for call in graph.calls] == ["0", "1"]
        assert [tags(call) for call in graph.calls] == [[run.__name__]] * 2


def test_autotuning_and_templates_also_from_the_cache(traced):
    settings = {"max_autotune": True, "max_autotune_gemm_backends": "CPP,ATEN"}

    def f(x, w):
        return torch.bmm(x, w)  # @tuned

    def run():
        with torch.no_grad(), torch._inductor.config.patch(settings):
            torch.compile(f)(torch.randn(2, 48, 64), torch.randn(2, 64, 32))

    (graph,) = traced(run).graphs
    (tuned,) = graph.autotuning
    assert (tuned.inputs[0].size, tuned.inputs[0].stride) == (
        ("2", "48", "64"),
        ("3072", "64", "1"),
    )
    assert (tuned.inputs[0].device, tag(tuned.source)) == ("cpu", "tuned")
    times = [choice.time_us for choice in tuned.choices]
    assert len(times) >= 2 and times == sorted(times)
    stored = json.loads((traced.folder / "graphs" / graph.id / "autotuning.json").read_text())
    assert stored[0]["choices"][0]["time_us"] == times[0]
    (again,) = traced(run).graphs
    assert (again.cached, again.autotuning) == (True, graph.autotuning)

    settings["max_autotune_gemm_backends"] = "CPP"
    (graph,) = traced(run).graphs
    (call,) = graph.calls
    assert (call.kind, tags(call), call.flops) == ("template", ["tuned"], 4 * 48 * 64 * 32)
    assert [step.kind for step in graph.steps] == ["template"]


def test_artifacts_can_be_switched_off_and_a_cprofile_on(traced):
    from inductor_trace._format.layout import ARTIFACTS

    def run():
        torch.compile(lambda x: x @ x)(torch.randn(16, 16))

    (graph,) = traced(run, skip=ARTIFACTS, cprofile=True).graphs
    folder = traced.folder / "graphs" / graph.id
    assert {p.name for p in folder.iterdir()} == {"graph.json", "compile.prof", "compile.stats"}
    assert not (traced.folder / "report.html").exists()
    assert not (traced.folder / "sources").exists()
    assert graph.calls[0].sources
    functions = {name for _, _, name in pstats.Stats(str(folder / "compile.prof")).stats}
    assert "compile_fx" in functions
    # What an earlier trace left out must not be missing from a later one through the cache.
    (graph,) = traced(run).graphs
    assert (folder / "ir_post_fusion.txt").exists()


@pytest.mark.parametrize("folder", ["inductor_trace", "torch/utils", "envs/torch/site-packages"])
def test_a_program_keeps_its_lines_whatever_its_folder_is_called(traced, tmp_path, folder):
    file = tmp_path / folder / "train.py"
    file.parent.mkdir(parents=True)
    file.write_text(
        "import torch\ndef f(x):\n    return x @ x\ntorch.compile(f)(torch.ones(8, 8))\n"
    )
    (graph,) = traced(lambda: runpy.run_path(str(file), run_name="__main__")).graphs
    assert [(s.file, s.line) for call in graph.calls for s in call.sources] == [(str(file), 3)]


def test_inductor_called_directly(traced):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.randn(16, 16)
    gm = make_fx(lambda x: (x @ x,))(x)
    trace = traced(lambda: torch._inductor.compile(gm, [x])(x))
    assert [call.kernel for call in trace.graphs[0].calls] == ["extern_kernels.mm"]
    assert [compile.graphs for compile in trace.compiles] == [["direct-inference"]]


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="this torch has no Triton")
def test_triton_code(traced):
    """Inductor's real Triton code, generated for the CPU. The kernels are not built or run."""
    import triton
    from torch._inductor.async_compile import AsyncCompile
    from triton.backends.compiler import GPUTarget

    def f(x, w):
        y = x @ w  # @product
        z = y.softmax(1)  # @softmax
        return z.sum(0)  # @columns

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 80, 32))
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(AsyncCompile, "triton", lambda *args, **kwargs: mock.Mock()),
    ):
        compiled = torch.compile(f, options={"cpu_backend": "triton"})
        (graph,) = traced(lambda: compiled(torch.randn(64, 32), torch.randn(32, 128))).graphs
    assert [call.code_line for call in graph.calls] == launches(code_of(traced, graph))
    assert [call.kind for call in graph.calls] == ["extern", "triton", "triton"]
    sites = call_sites(code_of(traced, graph))
    assert [(s.line, s.kernel, s.kind) for s in sites] == [
        (call.code_line, call.kernel, call.kind) for call in graph.calls
    ]
    assert set(graph.calls[1].nodes) <= set(sites[1].fragment)
    assert [tags(call)[0] for call in graph.calls[:2]] == ["product", "softmax"]
    assert set(tags(graph.calls[2])) == {"softmax", "columns"}
    assert "reduction" in {pair.cause for pair in graph.unfused}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_times_from_the_profiler(traced, device, monkeypatch):
    """On the CPU, the path for accelerators is forced, and it reads the ranges' host times."""

    from inductor_trace._recording.timing import timer

    monkeypatch.setattr(timer, "PROFILED_RUNS", 2)
    monkeypatch.setattr(timer, "_has_clocks", lambda tally: False)

    def f(x):
        y = F.linear(x, x)  # @product
        return y.sin()  # @sine

    def run():
        compiled = torch.compile(f)
        for _ in range(7):
            compiled(torch.randn(64, 64, device=device))

    (graph,) = traced(run, profile=True).graphs
    assert [(tags(call), call.runs) for call in graph.calls] == [(["product"], 6), (["sine"], 6)]
    assert all(call.time_us > 0 and call.device == device for call in graph.calls)
