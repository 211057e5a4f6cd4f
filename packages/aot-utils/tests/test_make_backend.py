import copy
import runpy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aot_utils
from aot_utils import FallbackError, FallbackWarning, make_backend
from aot_utils._checking.catalog import cases
from aot_utils._checking.judging import judge

from .support import EXAMPLE, alive_at_last_operator, aten, heard, shout


def unchanged(gm, example_inputs):
    return gm


def demanding(gm, example_inputs):
    """Insists on what `simple` promises, and returns contiguous copies, as outside runtimes do."""
    inputs, outputs = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node().args[0]
    assert all(node.users for node in inputs)
    assert len(set(outputs)) == len(outputs)
    assert all(
        node.op == "call_function" and not getattr(node.target, "is_view", False)
        for node in outputs
    )
    assert not any(aot_utils.is_with_effects(n) for m in gm.modules() for n in m.graph.nodes)
    if not any(node.meta.get("val").__class__ is torch.SymInt for node in gm.graph.nodes):
        assert all(torch.is_tensor(value) for value in example_inputs)
    boxed = aot_utils.make_boxed_func(gm)

    def run(args):
        return [y.contiguous().clone() if torch.is_tensor(y) else y for y in boxed(args)]

    run._boxed_call = True
    return run


def every_other(node):
    return sum(map(ord, node.name)) % 2 == 0


VARIANTS = {
    "plain": lambda: make_backend(unchanged, strict=True),
    "simple": lambda: make_backend(demanding, simple=True, decompositions="core", strict=True),
    "simple, symbolic": lambda: make_backend(
        demanding, simple=True, specialize=False, recompute=True, strict=True
    ),
    "pieces": lambda: make_backend(unchanged, supported=every_other),
    "simple pieces": lambda: make_backend(demanding, simple=True, supported=every_other),
}


@pytest.mark.parametrize(
    "variant",
    [
        name if name in ("simple", "simple pieces") else pytest.param(name, marks=pytest.mark.slow)
        for name in VARIANTS
    ],
)
def test_the_checker_finds_nothing(variant):
    backend = VARIANTS[variant]()
    verdicts = {case.name: judge(case, backend, "cpu") for case in cases()}
    assert {name: v for name, v in verdicts.items() if v.result not in ("pass", "fell_back")} == {}
    assert {fallback.reason for fallback in backend.fallbacks} <= {"not supported"}


@pytest.mark.parametrize("variant", ["plain", "simple", "pieces", "simple pieces"])
@pytest.mark.filterwarnings("ignore::aot_utils.FallbackWarning")
def test_saved_tensors_are_released(variant):
    assert alive_at_last_operator(VARIANTS[variant]()) <= 2


def test_each_compiler_gets_its_graphs_and_the_keywords_that_it_names():
    seen = []

    def forward(gm, example_inputs, *, options, mode, kind, parameters):
        seen.append((kind, options, mode, sorted(example_inputs[i].shape for i in parameters)))
        assert torch.ones(2).sum().item() == 2
        return gm

    def other(gm, example_inputs, parameters, **rest):
        seen.append(("other", rest, [example_inputs[i].shape for i in parameters]))
        return gm

    weight, x = nn.Parameter(torch.ones(3, 5)), torch.ones(2, 3, requires_grad=True)
    layer = nn.BatchNorm1d(3, affine=False)

    def f(x):
        return layer(x) @ weight

    backend = make_backend(forward, backward_compiler=other, simple=True)
    torch.compile(f, backend=backend, options={"level": 3})(x).sum().backward()
    with torch.no_grad():
        torch.compile(f, backend=make_backend(forward), mode="fast")(x)
        torch.compile(f, backend=make_backend(forward, inference_compiler=other))(x)
    assert seen == [
        ("forward", {"level": 3}, None, [(3, 5)]),
        ("other", {}, [(3, 5)]),
        ("inference", {}, "fast", [(3, 5)]),
        ("other", {}, [(3, 5)]),
    ]


def test_options_that_no_compiler_takes_are_not_silently_dropped():
    with pytest.warns(UserWarning, match="unchanged takes no mode"):
        torch.compile(lambda x: x + 1, backend=make_backend(unchanged), mode="fast")(torch.ones(1))


def targets_seen(function, x, **settings):
    graphs = []
    backend = make_backend(lambda gm, _: graphs.append(gm) or gm, **settings)
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), function(x))
    return {node.target for gm in graphs for node in gm.graph.nodes if node.op == "call_function"}


def test_decompositions():
    def f(x):
        return nn.functional.silu(x).softmax(0)

    x = torch.randn(4)
    assert targets_seen(f, x) == {aten.silu.default, aten._softmax.default}
    assert all(torch.Tag.core in op.tags for op in targets_seen(f, x, decompositions="core"))
    assert aten.amax.default in targets_seen(f, x, decompositions=["core", aten._softmax])
    own = {aten.silu: lambda x: x / (1 + (-x).exp())}
    assert aten.neg.default in targets_seen(f, x, decompositions=own)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"decompositions": "cor"}, "not 'cor'"),
        ({"decompositions": [aten.mm.out, aten._print]}, "no decomposition of aten"),
        ({"supported": ["aten.add"]}, "set of operators"),
        ({"backward_compiler": "inductor"}, "a compiler is a function"),
    ],
)
def test_bad_arguments(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make_backend(unchanged, **settings)


def test_one_compile_for_each_shape_and_none_of_dynamos():
    shapes = []

    def compiler(gm, example_inputs):
        shapes.append([x.shape for x in example_inputs])
        values = [node.meta["val"] for node in gm.graph.nodes if node.op != "output"]
        assert all(type(size) is int for value in values for size in value.shape)
        return gm

    def f(x):
        return x.reshape(x.shape[0] * 2, -1).sin() / x.shape[0]

    compiled = torch.compile(
        f, backend=make_backend(compiler, simple=True, strict=True), dynamic=True
    )
    compiled(torch.ones(3, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (5, 3, 5):
            x = torch.randn(rows, 4)
            torch.testing.assert_close(compiled(x), f(x))
    assert shapes == [[(3, 4)], [(5, 4)]]


@torch.compiler.nested_compile_region
def region(x):
    return shout(x, "inner").cos()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.filterwarnings("ignore::aot_utils.FallbackWarning")
def test_effects_keep_their_order_in_both_directions_and_in_subgraphs(variant):
    def f(x):
        shout(x * 2, "unused")
        return shout(shout(x, "one").sin(), "two")

    backend, x = VARIANTS[variant](), torch.randn(2, requires_grad=True)
    result = torch.autograd.grad(torch.compile(f, backend=backend, fullgraph=True)(x).sum(), x)
    nested = torch.compile(
        lambda x: region(shout(region(x), "between")), backend=backend, fullgraph=True
    )
    y = nested(x.detach())
    assert heard == ["unused", "one", "two", "back", "back", "inner", "between", "inner"]
    torch.testing.assert_close(result, torch.autograd.grad(f(x).sum(), x))
    torch.testing.assert_close(y, region(region(x.detach()) + 1))
    assert {fallback.reason for fallback in backend.fallbacks} <= {"not supported"}


def mixed(x):
    y = x.sin() * 2
    return y.cumsum(0).sin().view(-1, 1)


def test_an_unsupported_operator_runs_in_pytorch_and_says_so():
    x, supported = torch.randn(4), {aten.sin, aten.mul.Tensor}
    line = mixed.__code__.co_firstlineno + 2
    with pytest.warns(FallbackWarning, match=rf"aten\.cumsum\.default at .*\.py:{line} ") as caught:
        assert targets_seen(mixed, x, supported=supported) == {aten.sin.default, aten.mul.Tensor}
    assert sum(warning.category is FallbackWarning for warning in caught) == 1
    with pytest.raises(Exception, match="strict, and cannot compile aten.cumsum") as raised:  # noqa: RUF043
        targets_seen(mixed, x, supported=supported, strict=True)
    assert isinstance(raised.value.inner_exception, FallbackError)


@pytest.mark.parametrize("environment", ["work", "torch"])
def test_a_fallback_has_a_librarys_line_whatever_the_environment_is_called(tmp_path, environment):
    file = tmp_path / "envs" / environment / "site-packages/modeling.py"
    file.parent.mkdir(parents=True)
    file.write_text("def layer(x):\n    return x.cumsum(0)\n")
    library = {"__name__": __name__}
    exec(compile(file.read_text(), str(file), "exec"), library)
    layer, backend = library["layer"], make_backend(unchanged, supported={aten.sin})
    with pytest.warns(FallbackWarning):
        torch.compile(lambda x: layer(x).sin(), backend=backend)(torch.ones(3))
    assert [(fallback.file, fallback.line) for fallback in backend.fallbacks] == [(str(file), 2)]


def test_a_compiler_that_fails_after_changing_the_graph():
    def clumsy(gm, example_inputs):
        gm.graph.find_nodes(op="call_function", target=aten.sin.default)[
            0
        ].target = aten.cos.default
        gm.recompile()
        raise KeyError("oops")

    backend, x = make_backend(clumsy), torch.randn(4)
    with pytest.warns(FallbackWarning, match="the compiler raised KeyError"):
        torch.testing.assert_close(torch.compile(mixed, backend=backend)(x), mixed(x))
    assert [(f.operator, f.kind, f.file) for f in backend.fallbacks] == [
        (None, "inference", __file__)
    ]
    with pytest.raises(Exception, match="strict"):
        torch.compile(mixed, backend=make_backend(clumsy, strict=True))(x)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (lambda x: [], "returned 0 values, not 1"),
        (lambda x: x.double(), r"returned torch\.float64 \[4\] on cpu for sin, not torch\.float32"),
        (lambda x: x.numpy(), "returned a ndarray"),
    ],
)
def test_a_wrong_kind_of_result_is_named(result, words):
    with pytest.raises(RuntimeError, match=words):
        torch.compile(lambda x: x.sin(), backend=make_backend(lambda *_: result, simple=True))(
            torch.ones(4)
        )


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.sin() * b,
    lambda a, b: a @ b,
    lambda a, b: a.t(),
    lambda a, b: a.unsqueeze(0)[0],
    lambda a, b: a.reshape(-1).flip(0).view(a.shape[0], -1),
    lambda a, b: a.max(0, keepdim=True)[0].expand_as(b),
    lambda a, b: a.split(1)[0] * b / a.shape[0],
    lambda a, b: a.detach(),
]
PICK = st.integers(0, 20)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), PICK, PICK), min_size=1, max_size=6),
    st.lists(PICK, min_size=1, max_size=4),
    st.sampled_from(list(VARIANTS)),
    st.booleans(),
)
def test_random_programs_match_eager_in_values_gradients_and_aliases(
    steps, picked, variant, dynamic
):
    def f(x, y):
        values = [x, y]
        for step, a, b in steps:
            values.append(step(values[a % len(values)], values[b % len(values)]))
        return [values[-1], *(values[index % len(values)] for index in picked)]

    def observe(function):
        torch.manual_seed(0)
        x, y = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3).t()
        results = function(x, y)
        loss = x.sum() + sum((result * (n + 1)).sum() for n, result in enumerate(results))
        storages = [tensor.untyped_storage().data_ptr() for tensor in (x, y, *results)]
        return (
            [r.detach() for r in results],
            torch.autograd.grad(loss, x),
            [storages.index(s) for s in storages],
        )

    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        backend = VARIANTS[variant]()
        torch.testing.assert_close(
            observe(torch.compile(f, backend=backend, dynamic=dynamic)), observe(f)
        )
    assert {fallback.reason for fallback in backend.fallbacks} <= {"not supported"}


class Transformer(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, width))

    def forward(self, x):
        h = self.norms[0](x)
        q, k, v = (f(h).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + ((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x + self.mlp(self.norms[1](x))


def test_the_numpy_example_trains_a_transformer_with_no_fallback():
    backend = runpy.run_path(str(EXAMPLE))["backend"]
    model = nn.Sequential(Transformer(), Transformer(), nn.Linear(16, 16), nn.LogSoftmax(-1))
    x = nn.functional.one_hot(torch.randint(16, (4, 6)), 16).float()

    targets = x.roll(1, 1)

    def train(model, wrap):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.2), []
        loss_of = wrap(lambda x: -(model(x) * targets).sum(-1).mean())
        for _ in range(15):
            optimizer.zero_grad()
            losses.append(loss_of(x))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    expected = train(copy.deepcopy(model), lambda f: f)
    losses = train(model, lambda f: torch.compile(f, backend=backend, fullgraph=True))
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-3)
    assert (losses[-1] < 0.7 * losses[0], backend.fallbacks) == (True, [])
    assert len(EXAMPLE.read_text().splitlines()) < 100
