"""Regions marked with torch's own mark, and the faults that they show in torch alone."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.invoke_subgraph import (
    NestedCompileRegionOptions,
    get_invoke_subgraph_compile_options,
)
from torch.compiler import nested_compile_region
from torch.testing import assert_close

from regional_inductor import compile_subgraphs, region


@pytest.fixture(autouse=True)
def allow_options():
    with torch._dynamo.config.patch(enable_invoke_subgraph_regional_compile=True):
        yield


@pytest.fixture(params=["pass", "backend"])
def compile_(request):
    as_pass = aot_autograd(fw_compiler=compile_subgraphs, bw_compiler=compile_subgraphs)
    backend = as_pass if request.param == "pass" else "regional"
    return functools.partial(torch.compile, backend=backend, fullgraph=True)


def spy(calls, label):
    def compiler(graph, example_inputs):
        calls.append(f"compile {label}")
        return lambda *inputs: (calls.append(label), graph(*inputs))[1]

    return compiler


def mark(function, forward=None, backward=None):
    return nested_compile_region(function, options=NestedCompileRegionOptions(forward, backward))


def check(compiled, function, *shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    got, want = compiled(*inputs), function(*inputs)
    assert_close(got, want)
    assert_close(torch.autograd.grad(got.sum(), inputs), torch.autograd.grad(want.sum(), inputs))


def test_a_saved_input_is_not_overwritten(compile_):
    """Inductor alone reuses the buffer of `h`, which the second call has saved for its backward."""
    options = get_invoke_subgraph_compile_options()
    block = nested_compile_region(lambda x, w: (x * w).sin() @ w, options=options)

    def model(x, w):
        h = block(x @ w, w)
        return block(h, w) @ w

    check(compile_(model), model, (8, 8), (8, 8))


@pytest.mark.parametrize("marker", [region, nested_compile_region])
def test_llama_gradients(marker, llama, same_gradients, monkeypatch):
    model = llama(layers=3).train()
    eager = copy.deepcopy(model)
    ids = torch.randint(1, 64, (1, 16))
    eager(ids, labels=ids, use_cache=False).loss.backward()
    layer = type(model.model.layers[0])
    original = layer.forward
    monkeypatch.setattr(layer, "forward", marker(lambda *a, **k: original(*a, **k)))
    compiled = torch.compile(model, backend="regional", fullgraph=True)
    compiled(ids, labels=ids, use_cache=False).loss.backward()
    same_gradients(model, eager)


def test_generate_with_marked_layers(llama):
    model = llama(layers=3)
    ids, arguments = torch.randint(3, 64, (1, 6)), {"max_new_tokens": 5, "do_sample": False}
    want = model.generate(ids, **arguments)
    calls = []
    marker = region(forward=spy(calls, "layer"))
    for layer in model.model.layers:
        marker(layer)
    model.forward = torch.compile(model.forward, backend="regional")
    assert_close(model.generate(ids, **arguments), want)
    assert (calls.count("compile layer"), calls.count("layer")) == (3, 15)


def test_linear_with_torchs_inductor_options_and_a_tangent_used_twice(compile_):
    options = get_invoke_subgraph_compile_options()
    both = nested_compile_region(lambda x, w: (F.silu(F.linear(x, w)), x.cos()), options=options)

    def model(x, w):
        a, b = both(x, w)
        return a + b

    check(compile_(model), model, (4, 8), (8, 8))


def test_each_direction_is_compiled_once_and_inference_is_forward(compile_):
    calls = []
    wave = mark(lambda x: x.sin() * 2, spy(calls, "forward"), spy(calls, "backward"))

    def model(x):
        return wave(wave(x * 2)) * 3

    check(compile_(model), model, (4,))
    assert calls == ["compile forward", *["forward"] * 2, "compile backward", *["backward"] * 2]
    calls.clear()
    with torch.no_grad():
        compile_(model)(torch.ones(4))
    assert [call for call in calls if call != "compile forward"] == ["forward", "forward"]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_setting_for_one_direction(compile_, direction):
    calls = []
    wave = mark(lambda x: x.sin() * 2, **{direction: spy(calls, direction)})
    check(compile_(lambda x: wave(x)), wave, (4,))
    assert calls == [f"compile {direction}", direction]
    x = torch.randn(4)
    assert_close(compile_(lambda x: wave(x))(x), wave(x))


def test_a_nested_setting_is_used(compile_):
    calls = []
    inner = mark(lambda x: x.sin(), spy(calls, "inner"), spy(calls, "inner backward"))
    outer = mark(lambda x: inner(x * 2).exp(), spy(calls, "outer"))
    check(compile_(lambda x: outer(x)), outer, (4,))
    assert {"inner", "outer", "inner backward"} <= set(calls)


def test_a_region_inside_cond(compile_):
    calls = []
    wave = mark(lambda x: x.sin(), spy(calls, "wave"))
    run = compile_(lambda x: torch.cond(x.sum() > 0, lambda x: wave(x), lambda x: x.cos(), (x,)))
    x = torch.rand(4)
    assert_close((run(x), run(-x)), (x.sin(), x.cos()))
    assert calls == ["compile wave", "wave"]


def test_a_region_that_mutates_its_input(compile_):
    calls = []
    bump = mark(lambda state, x: state.add_(1) * x, spy(calls, "bump"))
    state, x = torch.zeros(4), torch.randn(4)
    with torch.no_grad():
        result = compile_(lambda state, x: bump(state, x) + bump(state, x))(state, x)
    assert_close((result, state), (3 * x, torch.full((4,), 2.0)))
    assert calls.count("bump") == 2


@pytest.mark.parametrize("computed", [False, True])
def test_a_repeated_argument_is_right_or_refused(compile_, computed):
    mix = nested_compile_region(lambda a, b: a.sin() * b + 1)

    def model(x, y):
        if computed:
            x, y = x * 2, y * 2
        return mix(x, x) + mix(x, y)

    x, y = torch.randn(4), torch.randn(4)
    if torch.__version__ < "2.12":
        assert_close(compile_(model)(x, y), model(x, y))
    else:
        with pytest.raises(
            RuntimeError, match=r"passes one tensor twice.*regional_inductor\.region"
        ):
            compile_(model)(x, y)


def test_the_pass_leaves_a_region_without_settings_as_traced():
    wave = nested_compile_region(lambda x: x.sin())
    run = torch.compile(
        lambda x: wave(wave(x)), backend=aot_autograd(fw_compiler=compile_subgraphs)
    )
    run(torch.ones(2))
    with torch.profiler.profile() as profile:
        assert_close(run(torch.ones(2)), torch.ones(2).sin().sin())
    assert [event.name for event in profile.events()].count("aten::sin") == 4


def test_the_pass_compiles_this_packages_marks_too():
    calls = []
    wave = region(
        lambda x: x.sin() * 2, forward=spy(calls, "forward"), backward=spy(calls, "backward")
    )

    def model(x):
        return wave(wave(x.exp()).tanh())

    backend = aot_autograd(fw_compiler=compile_subgraphs, bw_compiler=compile_subgraphs)
    check(torch.compile(model, backend=backend), model, (4,))
    assert calls.count("forward") == 2 and calls.count("backward") >= 2


def test_the_pass_takes_only_graph_modules():
    with pytest.raises(TypeError, match=r"expected a torch\.fx\.GraphModule, not Linear"):
        compile_subgraphs(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("closures", [False, True])
def test_two_settings_on_one_function_are_both_used_or_refused(compile_, closures):
    def make():
        return lambda x: x.sin()

    calls, body = [], make()
    one, other = (
        mark(body, spy(calls, "one")),
        mark(make() if closures else body, spy(calls, "other")),
    )
    run, x = compile_(lambda x: one(other(one(x)))), torch.randn(4)
    if closures and torch.__version__ < "2.12":
        assert_close(run(x), x.sin().sin().sin())
        assert [call for call in calls if " " not in call] == ["one", "other", "one"]
    else:
        with pytest.raises(RuntimeError, match=r"marked twice.*regional_inductor\.region"):
            run(x)


def test_closures_with_equal_settings_are_not_refused(compile_):
    calls = []
    compiler = spy(calls, "wave")
    one, other = (mark(lambda x: x.sin(), compiler) for _ in range(2))
    x = torch.randn(4)
    assert_close(compile_(lambda x: one(other(x)))(x), x.sin().sin())
    assert calls == ["compile wave", "wave", "wave"]


def test_generate_with_torchs_mark(compile_, llama, monkeypatch):
    model = llama(layers=2)
    ids, arguments = torch.randint(3, 64, (1, 6)), {"min_new_tokens": 4, "max_new_tokens": 4}
    want = model.generate(ids, do_sample=False, **arguments)
    calls = []
    layer = type(model.model.layers[0])
    original = layer.forward
    monkeypatch.setattr(
        layer, "forward", mark(lambda *a, **k: original(*a, **k), spy(calls, "layer"))
    )
    model.forward = compile_(model.forward)
    assert_close(model.generate(ids, do_sample=False, **arguments), want)
    assert calls.count("layer") == 8
