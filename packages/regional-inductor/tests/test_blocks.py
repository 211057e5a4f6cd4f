"""Which modules become blocks, and when they share code."""

import copy
import functools
import gc
import inspect
import io
import threading
import types
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import regional_inductor
from regional_inductor import RegionalWarning, report, restore


class Layer(nn.Module):
    def __init__(self, width=4, layer_idx=0):
        super().__init__()
        self.layer_idx = layer_idx
        self.scale = 0.5
        self.residual = True
        self.sizes = [1]
        self.linear = nn.Linear(width, width)
        self.act = nn.Tanh()

    def forward(self, x):
        y = self.act(self.linear(x.to(self.linear.weight.dtype))).to(x.dtype)
        y = y * self.scale * self.sizes[0]
        return x + y if self.residual else y


class Head(nn.Module):
    def forward(self, x):
        return x.softmax(-1)


class Net(nn.Module):
    def __init__(self, depth=4, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer(layer_idx=i) for i in range(depth))
        self.head = Head()
        self.out = nn.Linear(4, 4)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.out(self.head(x))


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return x * self.factor


X = torch.linspace(-1, 1, 12).view(3, 4)


def members(model):
    return [group.members for group in report(model).groups]


def test_a_deep_model_compiles_once_for_each_phase(pair, compiles, same_gradients):
    model, eager = pair(Net(depth=40), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(model(X), eager(X))
    assert compiles(model) == [1]
    for net in (model, eager):
        net(X.clone().requires_grad_()).square().sum().backward()
    same_gradients(model, eager)
    assert compiles(model) == [2]
    assert report(model).groups[0].compiled_calls == 80


def test_stages_of_different_width_are_groups_with_static_shapes(pair, compiles):
    def stage(width):
        return nn.Sequential(*(Layer(width) for _ in range(3)))

    shapes = []

    def backend(graph, inputs):
        shapes.extend(type(size) for value in inputs for size in value.shape)
        return graph

    model, eager = pair(nn.Sequential(stage(4), nn.Linear(4, 8), stage(8)), backend=backend)
    with torch.no_grad():
        assert_close(model(X), eager(X))
    assert members(model) == [("0.0", "0.1", "0.2"), ("2.0", "2.1", "2.2")]
    assert compiles(model) == [1, 1] and set(shapes) == {int}


def test_twin_stacks_give_way_to_their_blocks(pair):
    model, _ = pair(nn.ModuleDict({"a": Net(3), "b": Net(3)}))
    assert members(model) == [tuple(f"{net}.layers.{i}" for net in "ab" for i in range(3))]


def test_blocks_need_no_container_and_one_used_twice_counts_once(pair):
    model = nn.Module()
    model.first, model.second, model.norm = Layer(), Layer(), nn.LayerNorm(4)
    model.again = model.first
    assert members(pair(model)[0]) == [("first", "second")]


def test_a_model_without_repeats_is_compiled_whole_with_a_warning(pair, compiles):
    with pytest.warns(RegionalWarning, match="Layer has no repeated blocks"):
        model, eager = pair(Layer())
    assert_close(model(X), eager(X))
    assert compiles(model) == [1] and "the whole model" in str(report(model))


@pytest.mark.parametrize(
    "blocks", [Layer, "Layer", "layers.*", "layers", ["layers.[01]", "*.[23]"]]
)
def test_blocks_by_class_or_path(pair, blocks):
    assert members(pair(Net(), blocks=blocks)[0]) == [tuple(f"layers.{i}" for i in range(4))]


def test_each_block_has_its_own_settings(pair, compiles):
    seen = []

    def backend(label):
        return lambda graph, _, **options: (seen.append((label, options)), graph)[1]

    blocks = {Layer: {}, "layers.3": {"backend": backend("own")}, "head": {"mode": "fast"}}
    model, eager = pair(Net(), blocks=blocks, backend=backend("common"), options={"a": 1})
    with torch.no_grad():
        assert_close(model(X), eager(X))
    assert seen == [("common", {"options": {"a": 1}}), ("own", {}), ("common", {"mode": "fast"})]
    assert compiles(model) == [1, 1, 1]


def test_the_rest_is_compiled_on_request(pair, compiles):
    model, eager = pair(Net(), rest=True)
    with torch.no_grad():
        assert_close(model(X), eager(X))
    assert members(model)[1:] == [("head",)] and compiles(model) == [1, 1]


@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2), (False, 3)])
def test_dynamic(pair, compiles, dynamic, count):
    model, eager = pair(Net(), dynamic=dynamic)
    with torch.no_grad():
        for rows in (3, 5, 7):
            x = torch.randn(rows, 4)
            assert_close(model(x), eager(x))
    assert compiles(model) == [count]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"blocks": "Layr"}, ValueError, "matches 'Layr'; did you mean Layer"),
        ({"blocks": nn.Conv2d}, ValueError, "matches 'Conv2d'"),
        ({"blocks": 3}, TypeError, "named by a module class"),
        ({"blocks": []}, ValueError, "blocks is empty"),
        ({"blocks": {Layer: "fast"}}, TypeError, "must be a dict"),
        ({"blocks": [Layer, nn.Tanh]}, ValueError, "'layers.0.act' lies inside the block"),
        ({"fulgraph": True}, TypeError, "fulgraph"),
        ({"mode": "fastest"}, RuntimeError, "fastest"),
        ({"backend": "nothing"}, Exception, "nothing"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(pair, compiles, arguments, error, message):
    model, _ = pair(Net())
    model(X)
    before = compiles(model)
    with pytest.raises(error, match=message):
        regional_inductor.compile(model, **arguments)
    assert compiles(model) == before


def test_only_modules_are_compiled_and_only_compiled_ones_reported():
    with pytest.raises(TypeError, match="not function"):
        regional_inductor.compile(lambda x: x)
    with pytest.raises(ValueError, match="has no regions"):
        report(Net())


def double_output(_module, _args, output):
    return output * 2


def set_weight(layer):
    layer.linear.weight.data = torch.eye(4).t()


CHANGES = {
    "constant": lambda layer: setattr(layer, "scale", 3.0),
    "flag": lambda layer: setattr(layer, "residual", False),
    "list": lambda layer: layer.sizes.insert(0, 2),
    "dtype": lambda layer: layer.double(),
    "strides": set_weight,
    "no bias": lambda layer: setattr(layer.linear, "bias", None),
    "frozen": lambda layer: layer.requires_grad_(False),
    "submodule": lambda layer: setattr(layer, "act", nn.Sigmoid()),
    "method": lambda layer: setattr(layer.act, "forward", torch.sin),
    "hook": lambda layer: layer.register_forward_hook(double_output),
    "inner hook": lambda layer: layer.linear.register_forward_hook(double_output),
    "inner pre-hook": lambda layer: layer.act.register_forward_pre_hook(lambda _, a: a[0] + 1),
    "parametrization": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.linear, "weight", nn.Softplus()
    ),
}


def train_both(model, eager):
    outputs = []
    for net in (model, eager):
        net.zero_grad()
        outputs.append(net(X.clone().requires_grad_()))
        outputs[-1].square().sum().backward()
    assert_close(*outputs)


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_differs_gets_its_own_code(change, later, same_gradients, compiles):
    model = Net()
    eager = copy.deepcopy(model)
    if later:
        train_both(regional_inductor.compile(model, backend="aot_eager"), eager)
    for net in (model, eager):
        CHANGES[change](net.layers[2])
    if not later:
        regional_inductor.compile(model, backend="aot_eager")
    train_both(model, eager)
    same_gradients(model, eager)
    # A block's own hooks run around the compiled code.
    assert sum(compiles(model)) == (1 if change == "hook" else 2)


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)[:-1]), st.integers(0, 2)), max_size=4))
def test_any_series_of_changes_matches_eager(changes):
    model = Net(depth=3)
    eager = copy.deepcopy(model)
    train_both(regional_inductor.compile(model, backend="eager"), eager)
    for change, index in changes:
        for net in (model, eager):
            CHANGES[change](net.layers[index])
        train_both(model, eager)


@pytest.mark.parametrize(
    "make",
    [
        lambda k: lambda x: x * k,
        lambda k: lambda x, k=k: x * k,
        lambda k: functools.partial(torch.mul, other=k),
        lambda k: torch.tensor(k).mul,
        lambda k: Scaler(k).apply,
        lambda k: [torch.sin, torch.cos, torch.tanh][int(k)],
    ],
    ids=["closure", "default", "partial", "tensor", "method", "builtin"],
)
def test_blocks_that_hold_different_functions(pair, make):
    model = Net(depth=3)
    for index, layer in enumerate(model.layers):
        del layer.act
        layer.act = make(index + 0.5)
    model, eager = pair(model)
    with warnings.catch_warnings(action="ignore", category=RegionalWarning):
        train_both(model, eager)


def test_hooks_inside_every_block_share_code_and_keep_their_own_state(pair, compiles):
    model, eager = pair(Net())
    seen = {}
    for net in (model, eager):
        for index, layer in enumerate(net.layers):
            outputs = seen[net, index] = []
            layer.linear.register_forward_hook(lambda m, a, out, to=outputs: to.append(out))
        with torch.no_grad():
            net(X)
    assert_close([seen[model, i] for i in range(4)], [seen[eager, i] for i in range(4)])
    assert compiles(model) == [1]


def test_changes_to_the_class_and_global_hooks_are_seen(pair, monkeypatch):
    model, eager = pair(Net())
    model(X)
    monkeypatch.setattr(Layer, "forward", lambda self, x: self.linear(x).cos())
    assert_close(model(X), eager(X))
    calls = []
    with nn.modules.module.register_module_forward_hook(lambda m, a, out: out + 1):
        assert_close(model(X), eager(X))
    with nn.modules.module.register_module_forward_pre_hook(lambda m, a: calls.append(m)):
        model(X)
    assert calls.count(model.layers[1].linear) == 1
    assert_close(model(X), eager(X))


@pytest.mark.parametrize(
    ("use", "count"),
    [
        (lambda x, i: x / (i + 1), 1),
        (lambda x, i: x.sin() if i % 2 else x.cos(), 2),
        (lambda x, i: x * [float(k) for k in range(1, 13)][i], 12),
    ],
)
def test_a_layer_index_that_is_used_as_a_value(pair, compiles, use, count):
    class Numbered(Layer):
        def forward(self, x):
            return use(self.linear(x), self.layer_idx)

    model, eager = pair(Net(depth=12, layer=Numbered))
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        assert_close(model(X), eager(X))
    assert compiles(model) == [count]
    assert ["cannot share code" in str(w.message) for w in caught] == [True] * (count == 12)


def test_attributes_and_buffers_that_a_block_writes(pair):
    class Counting(Layer):
        def __init__(self, layer_idx):
            super().__init__(layer_idx=layer_idx)
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x):
            self.last = self.norm(self.linear(x))
            return self.last

    model, eager = pair(Net(layer=Counting), backend="aot_eager")
    train_both(model, eager)
    assert_close(model.state_dict(), eager.state_dict())
    assert_close([m.last for m in model.layers], [m.last for m in eager.layers])


class Breaking(Layer):
    noisy = False

    def forward(self, x):
        x = self.linear(x)
        if self.noisy:
            torch._dynamo.graph_break()
        return x.tanh()


def test_a_graph_break_in_one_block_is_reported_and_spares_the_others(pair):
    model = Net(layer=Breaking)
    model.layers[0].noisy = True
    model, eager = pair(model)
    with pytest.warns(RegionalWarning, match="graph break") as caught, torch.no_grad():
        for rows in (3, 5):
            assert_close(model(X[:1].repeat(rows, 1)), eager(X[:1].repeat(rows, 1)))
    [group] = report(model).groups
    [(reason, where)] = group.fallbacks.items()
    assert "graph_break" in reason and where == {"layers.0": 2} and group.compiled_calls == 6
    assert [warning.category for warning in caught].count(RegionalWarning) == 1


def test_fullgraph_refuses_a_graph_break(pair):
    model, _ = pair(Net(layer=Breaking), fullgraph=True)
    model.layers[1].noisy = True
    with pytest.raises(torch._dynamo.exc.Unsupported):
        model(X)


def test_past_the_recompile_limit_a_block_runs_eager_and_says_why(pair):
    model, eager = pair(Net(), dynamic=False, recompile_limit=2)
    with pytest.warns(RegionalWarning, match="limit of 2 compiles.*has size"), torch.no_grad():
        for rows in (2, 3, 4, 2):
            x = torch.randn(rows, 4)
            assert_close(model(x), eager(x))
    [group] = report(model).groups
    assert (len(group.compiles), group.compiled_calls, group.fallback_calls) == (2, 12, 4)
    strict, _ = pair(Net(), dynamic=False, recompile_limit=1, fullgraph=True)
    with pytest.raises(RuntimeError, match="limit of 1 compiles"), torch.no_grad():
        strict(X), strict(X[:2])


def test_the_report_reads_well(pair):
    model, _ = pair(Net())
    model.layers[2].residual = False
    with torch.no_grad():
        model(X)
        with torch.compiler.set_stance("force_eager"):
            model(X)
    lines = str(report(model)).splitlines()
    assert lines[0] == "Layer x4: layers.0-3"
    assert lines[1].startswith("  2 compiles in ")
    assert lines[2].endswith("first call") and lines[3].endswith("residual is False, not True")
    assert lines[4:] == [
        "  4 of 8 calls ran compiled",
        "    4 calls of layers.0-3: eager: the compiler's stance is force_eager",
    ]
    assert all(compile.seconds > 0 for compile in report(model).groups[0].compiles)


def test_the_model_stays_itself_and_restore_leaves_no_trace():
    model = Net()
    before = {path: set(vars(module)) for path, module in model.named_modules()}
    keys, text, first = list(model.state_dict()), repr(model), model.layers[0]
    assert regional_inductor.compile(model, backend="eager") is model
    model(X)
    assert (type(model), list(model.state_dict()), repr(model)) == (Net, keys, text)
    assert model.layers[0] is first and type(first) is Layer
    assert list(inspect.signature(first.forward).parameters) == ["x"]
    assert restore(model) is model
    assert {path: set(vars(module)) for path, module in model.named_modules()} == before
    with pytest.raises(ValueError, match="has no regions"):
        report(model)


def test_other_wrappers_of_forward_are_kept_on_either_side(pair):
    model = Net()
    under, over = model.layers[0], model.layers[1]
    own = under.forward = types.MethodType(lambda self, x: Layer.forward(self, x) * 2, under)
    model, eager = pair(model)
    for net in (model, eager):
        inner = net.layers[1].forward
        net.layers[1].forward = lambda x, inner=inner: inner(x) + 1
    assert_close(model(X), eager(X))
    group = report(model).groups[0]
    assert group.compiled_calls == 4 and "layers.1" in group.members
    wrapper = over.forward
    assert_close(restore(model)(X), eager(X))
    assert under.forward is own and over.forward is wrapper


def test_to_load_state_dict_and_autocast(pair, compiles):
    model, eager = pair(Net(), backend="aot_eager")
    with torch.no_grad():
        model(X)
        for assign in (False, True):
            state = Net().state_dict()
            for net in (model, eager):
                net.load_state_dict(state, assign=assign)
            assert_close(model(X), eager(X))
        assert compiles(model) == [1]
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(model(X), eager(X))
        assert_close(model.to(torch.float64)(X.double()), eager.double()(X.double()))
    assert compiles(model) == [3]


def test_a_deep_copy_has_its_own_weights_and_shares_the_code(pair, compiles):
    model, eager = pair(Net())
    with torch.no_grad():
        model(X)
        clone = copy.deepcopy(model)
        model.layers[1].linear.weight.zero_()
        restore(model)
        assert_close(clone(X), eager(X))
    assert compiles(clone) == [1] and report(clone).groups[0].compiled_calls == 4


def test_a_saved_model_loads_without_this_package(pair):
    model, eager = pair(nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in "abc")))
    model(X)
    torch.save(model, file := io.BytesIO())
    assert b"regional" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(loaded(X), eager(X))
    assert_close(regional_inductor.compile(loaded, backend="eager")(X), eager(X))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_while_shapes_change(pair, same_gradients, reentrant):
    model, eager = pair(Net(), backend="aot_eager")
    for net in (model, eager):
        loss = 0
        for rows in (3, 5):
            x = X[:1].repeat(rows, 1).requires_grad_()
            for layer in net.layers:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            loss = loss + x.square().sum()
        loss.backward()
    same_gradients(model, eager)


def test_reset_drops_the_compiled_code(pair, compiles):
    model, eager = pair(Net())
    with torch.no_grad():
        model(X)
        torch.compiler.reset()
        assert_close(model(X), eager(X))
    assert compiles(model) == [2]


def test_tools_that_look_inside_see_the_plain_model(pair):
    model, eager = pair(Net())
    model(X)
    flops = []
    for net in (model, eager):
        with FlopCounterMode(display=False) as counter:
            net(X)
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0
    assert_close(torch.vmap(model)(X), eager(X))
    assert_close(torch.export.export(model, (X,)).module()(X), eager(X))
    assert_close(torch.fx.symbolic_trace(model)(X), eager(X))
    assert "FlopCounterMode" in str(report(model))


def test_an_enclosing_compile_is_right_and_announced(pair):
    model, eager = pair(Net())
    with pytest.warns(RegionalWarning, match="enclosing torch.compile"):
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(X), eager(X))


def test_threads_share_one_model(pair):
    model, eager = pair(Net())
    inputs, results = [torch.randn(3, 4) for _ in range(4)], {}
    model(X)
    threads = [
        threading.Thread(target=lambda x=x: results.update({id(x): [model(x) for _ in range(20)]}))
        for x in inputs
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        assert_close(results[id(x)], [eager(x)] * 20)


def test_an_error_in_a_block_reaches_the_caller_and_leaves_no_settings_behind(pair):
    before = torch._dynamo.config.get_config_copy(), torch.compiler.config.dynamic_sources
    model, eager = pair(Net())
    with pytest.raises(RuntimeError):
        model(torch.ones(3, 5))
    assert_close(model(X), eager(X))
    assert (torch._dynamo.config.get_config_copy(), torch.compiler.config.dynamic_sources) == before


def test_frozen_weights_are_never_shared(pair, compiles):
    with pytest.warns(RegionalWarning, match="freezing"):
        model, eager = pair(Net(depth=2).eval(), backend="inductor", options={"freezing": True})
    clone = copy.deepcopy(model)
    with torch.no_grad():
        assert_close(model(X), eager(X))
        for net in (clone, eager):
            net.layers[0].linear.weight.add_(1)
        assert_close(clone(X), eager(X))
    assert compiles(model) == [1, 1]


def test_cuda_graph_steps_begin_with_the_model_and_wait_for_a_backward(pair):
    model, eager = pair(Net(), backend="inductor", mode="reduce-overhead")
    for _ in range(2):  # The call that compiles, and one that does not.
        before = CUDAGraphTreeManager.get_curr_generation()
        with torch.no_grad():
            assert_close(model(X), eager(X))
        assert CUDAGraphTreeManager.get_curr_generation() == before + 1
    # After a mark, the manager would start a step although a backward is pending.
    assert not CUDAGraphTreeManager.user_invoked_mark_step()
    assert "forward" not in vars(restore(model))


@pytest.mark.cuda
@pytest.mark.parametrize("forwards", [1, 2])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_cuda(pair, same_gradients, mode, forwards):
    model, eager = pair(Net().cuda(), backend="inductor", mode=mode)
    for _ in range(4):
        for net in (model, eager):
            net.zero_grad()
            sum(net(X.cuda() + n).square().sum() for n in range(forwards)).backward()
        same_gradients(model, eager)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inference_on_cuda(pair, mode):
    model, eager = pair(Net().cuda(), backend="inductor", mode=mode)
    with torch.no_grad():
        for x in torch.randn(4, *X.shape, device="cuda"):
            assert_close(model(x), eager(x))


@pytest.mark.parametrize("tied", [0, 2])
def test_a_block_whose_weights_are_tied(pair, same_gradients, compiles, tied):
    class Two(Layer):
        def __init__(self, layer_idx):
            super().__init__()
            self.second = nn.Linear(4, 4)

        def forward(self, x):
            shared = self.second.weight is self.linear.weight
            return self.second(self.linear(x)) * (2 if shared else 1)

    model = Net(layer=Two)
    model.layers[tied].second.weight = model.layers[tied].linear.weight
    model, eager = pair(model)
    train_both(model, eager)
    same_gradients(model, eager)
    assert compiles(model) == [2]


def test_inference_mode(pair, compiles):
    model, eager = pair(Net(), backend="aot_eager")
    with torch.inference_mode():
        assert_close(model(X.clone()), eager(X))
    assert compiles(model) == [1]


def test_a_dropped_model_frees_its_weights(pair):
    model, _ = pair(Net(), backend="aot_eager")
    model(X).sum().backward()
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    gc.collect()
    assert [weight() for weight in weights] == [None] * 10
