import copy
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from regional_inductor import RegionalWarning, region


class Spy:
    """A compiler that runs graphs as they are, and notes what it compiled and how often it ran."""

    def __init__(self):
        self.graphs = []
        self.calls = 0

    def __call__(self, graph, example_inputs):
        self.graphs.append(graph.code)

        def run(*inputs):
            self.calls += 1
            return graph(*inputs)

        return run


def regional(function, **options):
    return torch.compile(function, backend="regional", **{"fullgraph": True, **options})


def check(function, *inputs, **options):
    """Compare results, gradients and changes to the inputs with eager."""
    outcomes = []
    for run in (function, regional(function, **options)):
        own = copy.deepcopy(inputs)
        torch.manual_seed(1)
        result = run(*own)
        if result.requires_grad:
            result.square().sum().backward()
        outcomes.append((result, own, [getattr(value, "grad", None) for value in own]))
    assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-4)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.fixture
def compiled(caplog):
    """Gives the names of the regions compiled so far, in order."""
    caplog.set_level(logging.INFO, "regional_inductor")
    return lambda: [r.args[0] for r in caplog.records if r.name == "regional_inductor"]


def test_outside_torch_compile_a_mark_does_nothing():
    spy = Spy()

    @region(forward=spy)
    def double(x, *, scale=2):
        """Twice."""
        return x * scale

    assert (double(3), double(3, scale=5), double.__name__, double.__doc__) == (
        6,
        15,
        "double",
        "Twice.",
    )
    assert not spy.graphs


def test_other_backends_get_the_same_graph_as_without_marks():
    codes = []

    def backend(graph, _):
        codes.append([node.target for node in graph.graph.nodes])
        return graph

    for inner in (lambda x: x.sin() * 2, region(lambda x: x.sin() * 2)):
        torch.compiler.reset()
        torch.compile(lambda x, f: f(f(x)), backend=backend, fullgraph=True)(torch.ones(2), inner)
    assert codes[0] == codes[1]


def test_inductor_compiles_a_region_once_and_only_the_region(compiled):
    @region
    def layer(x, weight):
        return F.linear(x, weight).relu() + x

    def model(x, weights):
        for weight in weights:
            x = layer(x.cos(), weight)
        return x

    check(model, leaf(4, 8), [leaf(8, 8) for _ in range(5)])
    assert compiled() == ["layer"]
    run, inputs = regional(model), (leaf(4, 8), [leaf(8, 8) for _ in range(5)])
    with torch.profiler.profile() as profile:
        run(*inputs)
    names = [event.name for event in profile.events()]
    assert (names.count("aten::cos"), names.count("aten::relu")) == (5, 0)


def test_each_direction_has_its_own_compiler_and_inference_uses_the_forward_one():
    forward, backward = Spy(), Spy()
    wave = region(lambda x: x.sin(), forward=forward, backward=backward)
    check(lambda x: wave(wave(x * 2) + 1), leaf(4))
    assert (len(forward.graphs), forward.calls, len(backward.graphs), backward.calls) == (
        1,
        2,
        1,
        2,
    )
    assert "sin" in forward.graphs[0] and "cos" in backward.graphs[0]
    with torch.no_grad():
        check(lambda x: wave(x), torch.randn(4))
    assert (len(forward.graphs), len(backward.graphs)) == (2, 1)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_direction_without_a_compiler_runs_as_traced(direction):
    wave = region(lambda x: x.sin() * 3, **{direction: None})
    check(lambda x: wave(x), leaf(4))
    run = regional(lambda x: wave(x))
    run(leaf(4)).sum().backward()
    with torch.profiler.profile() as profile:
        run(leaf(4)).sum().backward()
    eager = {event.name for event in profile.events()} & {"aten::sin", "aten::cos"}
    assert eager == {"aten::sin" if direction == "forward" else "aten::cos"}


def test_inductor_options_reach_their_own_direction():
    seen = []

    def note(label):
        return lambda graph: seen.append((label, any("cos" in str(n.target) for n in graph.nodes)))

    wave = region(
        lambda x: x.sin() * 3,
        options={"post_grad_custom_pre_pass": note("common")},
        backward={"post_grad_custom_pre_pass": note("backward")},
    )
    check(lambda x: wave(x), leaf(4))
    assert seen == [("common", False), ("backward", True)]


def test_options_of_torch_compile_lie_beneath_a_regions_own():
    seen = []
    plain = region(lambda x: x.sin() * 3)
    own = region(
        lambda x: x.sin() * 3, options={"post_grad_custom_pre_pass": lambda _: seen.append("own")}
    )
    options = {"post_grad_custom_pre_pass": lambda _: seen.append("outer")}
    check(lambda x: own(plain(x)), torch.randn(4), options=options)
    assert seen == ["outer", "own"]


def test_a_boxed_compiler_is_called_with_a_list():
    wave = region(lambda x: x.sin(), forward=lambda graph, _: make_boxed_func(graph), backward=None)
    check(lambda x: wave(x), leaf(4))


def test_two_settings_on_one_function_stay_apart():
    def body(x):
        return x.sin()

    first, second = Spy(), Spy()
    one, other = region(body, forward=first), region(body, forward=second)
    check(lambda x: one(other(one(x))), torch.randn(4))
    assert (first.calls, second.calls) == (2, 1)


def test_a_second_mark_replaces_the_first():
    first, second = Spy(), Spy()
    wave = region(region(lambda x: x.sin(), forward=first), forward=second)
    check(lambda x: wave(x), torch.randn(4))
    assert (first.calls, second.calls) == (0, 1)


def test_one_compiled_function_follows_the_mark_it_is_given():
    spies = Spy(), Spy()
    run = regional(lambda x, f: f(x))
    for spy in spies:
        run(torch.ones(2), region(torch.sin, forward=spy))
    assert [spy.calls for spy in spies] == [1, 1]


def test_a_nested_region_has_its_own_settings_and_order_is_that_of_the_calls(compiled):
    inside, outside = Spy(), Spy()

    @region(forward=inside, backward=None)
    def inner(x):
        return x.sin()

    @region(forward=outside, backward=None)
    def outer(x):
        with torch.no_grad():
            scale = inner(x.abs()).exp()
        return inner(x.tanh()) * scale

    check(lambda x: outer(outer(x * 2)), leaf(4))
    assert inside.calls == 4 and all("sin" in code for code in inside.graphs)
    assert not any("sin" in code for code in outside.graphs)
    assert compiled() == ["outer", "inner", "outer", "outer", "inner", "outer"]


@pytest.mark.parametrize("flip", [False, True])
def test_a_repeated_argument(flip):
    spy = Spy()
    mix = region(lambda a, b: a.sin() * b + 1, forward=spy, backward=None)
    check(lambda x, y: mix(x, y) + mix(x, x) if flip else mix(x, x) + mix(x, y), leaf(4), leaf(4))
    assert len(spy.graphs) == 2


def test_a_tangent_that_is_used_twice():
    both = region(lambda x: (x.sin(), x.cos()), forward=None)
    check(lambda x: sum(both(x)), leaf(4))


def test_compiles_again_only_for_other_shapes_dtypes_strides_aliasing_or_grad_mode():
    spy = Spy()
    mix = region(lambda a, b: a * b.sin(), forward=spy, backward=None)
    x, y, batch = torch.randn(4, 4), torch.randn(4, 4), torch.randn(3, 4, 4)
    cases = [
        (lambda: mix(x, y), 1),
        (lambda: mix(y, x) + mix(batch[1], y) + mix(batch[2], x), 0),
        (lambda: mix(x[:2], y[:2]), 1),
        (lambda: mix(x.double(), y.double()), 1),
        (lambda: mix(x.t(), y), 1),
        (lambda: mix(x, x.view(4, 4)), 1),
        (torch.no_grad()(lambda: mix(x, y)), 1),
        (lambda: mix(x + 1, y), 0),
    ]
    for function, new in cases:
        before = len(spy.graphs)
        assert_close(regional(lambda f: f(), dynamic=False)(function), function())
        assert len(spy.graphs) - before == new


def test_calls_that_use_different_results_share_code():
    spy = Spy()
    both = region(lambda x: (x.sin(), x.cos()), forward=spy)
    check(lambda x: both(both(x)[0])[1], torch.randn(4))
    assert (len(spy.graphs), spy.calls) == (1, 2)


def test_an_unused_result_leaves_its_gradient_none():
    both = region(lambda a, b: (a.sin(), b.sqrt()), forward=Spy(), backward=None)
    check(lambda a, b, c: both(a, b)[0] + sum(both(a, c.exp())), leaf(4), leaf(4), leaf(4))


def test_constants_that_compare_equal_do_not_share_code():
    scale = region(lambda x, k: 1 / (x * k), forward=Spy())
    check(lambda x: torch.stack([scale(x, 0.0), scale(x, -0.0)]), torch.ones(2))
    add = region(lambda x, k: x + k, forward=Spy())
    a, b = regional(lambda x: (add(x, 1), add(x, 1.0)))(torch.arange(2))
    assert (a.dtype, b.dtype) == (torch.int64, torch.float32)


def test_dynamic_shapes_compile_once_and_keep_their_guards(compiled):
    @region
    def fold(x, size):
        return x.sin().reshape(size).sum(0) * size[0]

    def model(x):
        return fold(x[1:] * 2, x[1:].shape) + fold(x[1:], x[1:].size())

    run = regional(model, dynamic=True)
    for rows in (5, 9, 12):
        x, y = (base := leaf(rows, 3)), base.detach().requires_grad_()
        assert_close(torch.autograd.grad(run(x).sum(), x), torch.autograd.grad(model(y).sum(), y))
    assert compiled() == ["fold"]


def test_dynamic_shapes_with_a_compiler_for_each_direction():
    spy = Spy()
    mean = region(lambda x: x.sin().flatten().mean() * x, forward=spy)
    run = regional(lambda x: mean(x), dynamic=True)
    for rows in (5, 9):
        x = leaf(rows, 3)
        assert_close(torch.autograd.grad(run(x).sum(), x), torch.autograd.grad(mean(x).sum(), x))
    assert len(spy.graphs) == 1


def test_a_size_that_depends_on_data():
    positive = region(lambda x: x[x > 0].exp(), forward=Spy(), backward=None)
    check(lambda x: positive(positive(x) - 2).sum(), leaf(16))


def test_mutation_aliasing_and_side_effects():
    notes = []

    @region
    def step(state, x):
        state.add_(x)
        notes.append(x.sum())
        return state[:2]

    def model(state, x):
        step(state, x).mul_(2)
        return step(state, state[:1].clone()) + notes[-2]

    check(model, torch.zeros(4), torch.ones(4))


def test_inputs_that_overlap_only_sometimes():
    bump = region(lambda a, b: a.add_(1) * b, forward=Spy())
    run = regional(lambda a, b: bump(a, b))
    for start in (None, 0, 2, 4, None):
        results = []
        for function in (run, bump):
            base = torch.arange(8.0)
            other = torch.arange(4.0) if start is None else base[start : start + 4]
            results.append((function(base[:4], other), base))
        assert_close(*results)


def test_autocast_inside_and_around_a_region():
    product = region(lambda a, b: a @ b, forward=Spy())

    def model(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            low = product(a, b)
        return low, product(a, b)

    inputs = torch.randn(4, 4), torch.randn(4, 4)
    assert_close(regional(model)(*inputs), model(*inputs))


def test_regions_inside_cond():
    spy = Spy()
    wave = region(lambda x: x.sin() * 2, forward=spy, backward=spy)

    def model(x):
        return torch.cond(x.sum() > 0, lambda x: wave(x) + 1, lambda x: wave(x * 3), (x,))

    run = regional(model)
    for sign in (1, -1):
        x = (torch.rand(4) * sign).requires_grad_()
        want = x.sin() * 2 + 1 if sign > 0 else (x * 3).sin() * 2
        got = run(x)
        assert_close(
            (got, *torch.autograd.grad(got.sum(), x)), (want, *torch.autograd.grad(want.sum(), x))
        )
    assert (len(spy.graphs), spy.calls) == (2, 4)


def test_regions_inside_while_loop():
    spy = Spy()
    grow = region(lambda x: x * 2, forward=spy)
    run = regional(lambda x: torch.while_loop(lambda x: x.sum() < 20, lambda x: (grow(x),), (x,)))
    assert_close(run(torch.ones(2))[0], torch.full((2,), 16.0))
    assert (len(spy.graphs), spy.calls) == (1, 4)


def test_a_checkpoint_recomputes_its_region_with_the_same_random_numbers():
    forward = Spy()
    noisy = region(lambda x: F.dropout(x.sin(), 0.5).exp(), forward=forward, backward=None)
    check(lambda x: checkpoint(lambda x: noisy(x).cos(), x, use_reentrant=False), leaf(64))
    assert (len(forward.graphs), forward.calls) == (1, 2)


def test_a_checkpoint_inside_a_region_and_one_outside_any():
    inner = region(
        lambda x: checkpoint(torch.sin, x, use_reentrant=False), forward=Spy(), backward=None
    )
    check(
        lambda x: checkpoint(lambda y: F.dropout(y).exp(), inner(x), use_reentrant=False), leaf(64)
    )


def test_an_autograd_function_inside_a_region():
    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad / 2

    spy = Spy()
    wave = region(lambda x: Halve.apply(x) * 3, forward=spy, backward=None)
    check(lambda x: wave(wave(x * 2)), leaf(4))
    assert len(spy.graphs) == 1


def test_marked_modules_share_code_and_stay_themselves():
    spy = Spy()
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)]
    assert all(region(layer, forward=spy, backward=None) is layer for layer in layers)
    model = copy.deepcopy(nn.Sequential(*layers))
    nn.init.zeros_(layers[0][0].weight)
    x = leaf(2, 4)
    assert_close(regional(model)(x), model(x))
    assert (len(spy.graphs), spy.calls) == (1, 3)
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x))


def test_a_graph_with_compiled_regions_can_be_pickled():
    wave = region(lambda x: x.sin() * 2)
    graphs = []

    def backend(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend("regional")(graph, inputs))
        return graphs[0]

    x = torch.randn(4)
    torch.compile(lambda x: wave(wave(x).cos()), backend=backend)(x)
    loaded = pickle.loads(pickle.dumps(graphs[0]))
    assert_close(loaded(x)[0], wave(wave(x).cos()))
    with torch.profiler.profile() as profile:
        loaded(x)
    assert {event.name for event in profile.events()} & {"aten::sin", "aten::cos"} == {"aten::cos"}


def test_a_marked_class_and_a_marked_method():
    spy = Spy()

    @region(forward=spy)
    class Wave(nn.Module):
        def forward(self, x):
            return self.shift(x.sin())

        @region(forward=spy)
        def shift(self, x):
            return x + 1

    wave = Wave()
    check(lambda x: wave(wave(x)), torch.randn(4))
    assert (len(spy.graphs), spy.calls) == (2, 4)


def test_a_graph_break_inside_a_region_is_announced():
    @region(forward=Spy())
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    with pytest.warns(RegionalWarning, match="region broken has a graph break"):
        check(lambda x: broken(x + 1), torch.randn(4), fullgraph=False)


def test_a_float_that_keeps_changing_ends_in_a_warning():
    spy = Spy()
    scale = region(lambda x, k: x * k, forward=spy)
    run = regional(lambda x, k: scale(x, k))
    with (
        torch._dynamo.config.patch(recompile_limit=3),
        pytest.warns(RegionalWarning, match="6 times"),
    ):
        for k in range(2, 12):
            assert_close(run(torch.ones(2), k / 3), torch.full((2,), k / 3))


def test_a_region_under_vmap_runs_as_traced_and_says_so():
    wave = region(lambda x: x.sin().sum(), forward=Spy())
    with pytest.warns(RegionalWarning, match="torch.func"):
        check(lambda x: torch.vmap(wave)(x), torch.randn(3, 4))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"options": {"max_autotun": True}}, ValueError, "max_autotun"),
        ({"options": "max-autotune"}, TypeError, "options must be a dict"),
        ({"backward": "eager"}, TypeError, "backward must be"),
        ({"forward": {"max_autotune": "yes"}}, ValueError, "max_autotune"),
    ],
)
def test_bad_settings_are_refused_at_the_mark(arguments, error, message):
    with pytest.raises(error, match=message):
        region(**arguments)


def test_bad_targets_and_compilers_are_named():
    with pytest.raises(TypeError, match="marks a function, a module or a module class"):
        region({"max_autotune": True})
    wave = region(torch.sin, forward=lambda graph, inputs: None)
    with pytest.raises(TypeError, match="returned None") as caught:
        regional(lambda x: wave(x))(torch.ones(2))
    assert "while compiling the region sin" in caught.value.__notes__


BODIES = [
    lambda a, b: a.sin() * b,
    lambda a, b: a.t(),
    lambda a, b: b,
    lambda a, b: (a + b).add_(1).t(),
    lambda a, b: torch.cat([a, b]).chunk(2)[1],
    lambda a, b: a.max(0, keepdim=True).values - b,
]


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.sampled_from(BODIES), *[st.integers(0, 9)] * 3), min_size=1, max_size=5)
)
def test_any_program_of_marked_steps_matches_eager(steps):
    torch.compiler.reset()
    spy = Spy()
    marks = [region(forward=spy, backward=None), region(forward=None, backward=spy), lambda f: f]
    program = [(marks[mark % 3](body), i, j) for body, i, j, mark in steps]

    def run(x, y):
        values = [x, y]
        for step, i, j in program:
            values.append(step(values[i % len(values)], values[j % len(values)]))
        return values[-1] * values[-2]

    check(run, leaf(3, 3), leaf(3, 3))
