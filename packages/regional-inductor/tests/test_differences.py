"""Blocks that differ in one way each, from the start or later, must compute what eager does."""

import collections
import dataclasses
import enum
import functools
import math
import operator
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.testing import assert_close

import regional_inductor
from regional_inductor import region, report

X = torch.tensor([[0.5, -1.0, 2.0]])
CHOSEN, GAINS = None, {}
Mode = enum.Enum("Mode", "A B")
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: float


class Block(nn.Module):
    def __init__(self, use, world):
        super().__init__()
        self.linear, self.other = nn.Linear(3, 3), nn.Tanh()
        self.use, self.world, self.closure = use, world, times(1)

    def forward(self, x):
        return self.use(self, self.linear(x)).tanh()


def attribute(use, *values):
    return lambda block, x: use(block.value, x), lambda block, n: setattr(block, "value", values[n])


def function(*values):
    return attribute(lambda value, x: value(x), *values)


def times(k):
    return lambda x: x * k


def ordered(last):
    found = collections.OrderedDict({1: 0, 2: 0})
    found.move_to_end(last)
    return found


def table(name, key, use=lambda found, x: x * found):
    def vary(block, n):
        getattr(block.world, name)[key(block)] = n + 2

    return lambda block, x: use(getattr(block.world, name)[key(block)], x), vary


def membership(name, add, remove):
    def vary(block, n):
        members = getattr(block.world, name)
        if block in members:
            remove(members, block)
        if n:
            add(members, block)

    return lambda block, x: x * 2 if block in getattr(block.world, name) else -x, vary


def hooked(block, n):
    gains = block.world.table
    if block.linear not in gains:
        block.linear.register_forward_hook(lambda module, args, y: y * gains[module])
    gains[block.linear] = n + 2


def chosen(part):
    def vary(block, n):
        block.world.chosen = part(block) if n or not block.world.chosen else block.world.chosen

    return lambda block, x: x * 2 if part(block) is block.world.chosen else -x, vary


def chosen_globally(part, test=operator.is_):
    def vary(block, n):
        global CHOSEN
        CHOSEN = part(block) if n or block.world.chosen is None else CHOSEN
        block.world.chosen = True

    return lambda block, x: x * 2 if test(part(block), CHOSEN) else -x, vary


def hooked_with_a_break(block, n):
    def hook(module, args, y):
        y = y * GAINS[module]
        torch._dynamo.graph_break()
        return y

    if block.linear not in GAINS:
        block.linear.register_forward_hook(hook)
    GAINS[block.linear] = torch.tensor(n + 2.0)


def tie(block, n):
    block.twin = block.other if n else nn.Tanh()


def share_list(block, n):
    block.first = []
    block.second = block.first if n else []


def count_through_lists(block, x):
    block.first.append(0)
    x = x * (1 + len(block.second))
    block.first.pop()
    return x


# For each: what the block computes, and how to give a block the first or second variation.
WAYS = {
    "float": attribute(operator.mul, 0.5, 0.25),
    "sign of zero": attribute(lambda k, x: 1 / (x * k), 0.0, -0.0),
    "sign of zero in a tuple": attribute(lambda k, x: 1 / (x * k[0]), (0.0,), (-0.0,)),
    "sign of zero in a list": attribute(lambda k, x: 1 / (x * k[0]), [0.0], [-0.0]),
    "sign of zero in a dataclass": attribute(lambda c, x: 1 / (x * c.k), Frozen(0.0), Frozen(-0.0)),
    "int or bool": attribute(lambda k, x: x * isinstance(k, bool), 1, True),
    "int or float in a tuple": attribute(lambda k, x: x * isinstance(k[0], int), (1,), (1.0,)),
    "string": attribute(lambda s, x: getattr(x, s)(), "sin", "cos"),
    "None": attribute(lambda k, x: x if k is None else -x, None, 0),
    "enum": attribute(lambda m, x: x if m is Mode.A else -x, Mode.A, Mode.B),
    "dtype": attribute(lambda d, x: x.to(d).float(), torch.int32, torch.float64),
    "slice": attribute(lambda s, x: x * x[:, s].sum(), slice(1), slice(2)),
    "range": attribute(lambda r, x: x * sum(r), range(2), range(3)),
    "set": attribute(lambda s, x: x * (1 in s), {1}, {2}),
    "dict": attribute(lambda d, x: x * d.get("a", 3), {"a": 1}, {"b": 1}),
    "dict order": attribute(lambda d, x: x * next(iter(d)), {1: 0, 2: 0}, {2: 0, 1: 0}),
    "named tuple": attribute(lambda p, x: x * p.b, Pair(1, 2), Pair(1, 3)),
    "NumPy number": attribute(lambda k, x: x * k, np.float32(1), np.float32(2)),
    "tensor": attribute(operator.mul, torch.tensor(1.0), torch.tensor(2.0)),
    "class": attribute(lambda c, x: x * c(1.5), int, float),
    "Tensor method": function(Tensor.sin, Tensor.cos),
    "Tensor operator": function(Tensor.__neg__, Tensor.__abs__),
    "torch function": function(torch.sin, torch.cos),
    "ATen operator": function(torch.ops.aten.sin.default, torch.ops.aten.cos.default),
    "builtin": function(operator.neg, abs),
    "math function": attribute(lambda f, x: x * f(1), math.sin, math.cos),
    "bound method": function(X.mul, X.add),
    "method of another tensor": function(X.mul, (X + 1).mul),
    "closure": function(times(1), times(2)),
    "default": function(*(lambda x, k=k: x * k for k in (1, 2))),
    "partial": function(*(functools.partial(torch.mul, other=k) for k in (1, 2))),
    "methodcaller": function(*map(operator.methodcaller, ("sin", "cos"))),
    "itemgetter": attribute(lambda g, x: x * g((1, 2)), *map(operator.itemgetter, (0, 1))),
    "submodule": function(nn.ReLU(), nn.Tanh()),
    "key of a dict": table("table", lambda block: block),
    "key of a weak dict": table("weak", lambda block: block),
    "submodule as key": table("table", lambda block: block.other),
    "parameter as key": table("table", lambda block: block.linear.weight),
    "tuple as key": table("table", lambda block: (block, "gain")),
    "id as key": table("table", id),
    "member of a set": membership("set", set.add, set.remove),
    "member of a list": membership("list", list.append, list.remove),
    "key in a hook": (lambda block, x: x, hooked),
    "is": chosen(lambda block: block),
    "is, of a submodule": chosen(lambda block: block.other),
    "is a global": chosen_globally(lambda block: block),
    "is a global parameter": chosen_globally(lambda block: block.linear.weight),
    "is a global closure": chosen_globally(lambda block: block.closure),
    "in a global list": chosen_globally(lambda block: block.other, lambda a, b: a in [b]),
    "key in a hook with a graph break": (lambda block, x: x, hooked_with_a_break),
    "OrderedDict order": attribute(lambda d, x: x * next(iter(d)), ordered(1), ordered(2)),
    "tied submodules": (lambda block, x: x * 2 if block.twin is block.other else -x, tie),
    "tied lists": (count_through_lists, share_list),
}


def check(way, start, changes, backend="eager", graph_break=False, calls=1):
    torch.compiler.reset()
    warnings.simplefilter("ignore", regional_inductor.RegionalWarning)
    use, vary = WAYS[way]
    if graph_break:
        use = lambda block, x, use=use: use(block, torch._dynamo.graph_break() or x + 1)  # noqa: E731
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        GAINS.clear()
        world = types.SimpleNamespace(table={}, set=set(), list=[], chosen=None)
        world.weak = weakref.WeakKeyDictionary()
        model = nn.Sequential(*(Block(use, world) for _ in start))
        for block, n in zip(model, start, strict=True):
            vary(block, n)
        if compiled:
            regional_inductor.compile(model, blocks=Block, backend=backend)
        with torch.no_grad():
            results.append([[[block(X) for _ in range(calls)][-1] for block in model]])
            for at, n in changes:
                vary(model[at % len(model)], n)
                results[-1].append([block(X) for block in model])
    assert_close(results[1], results[0], msg=lambda text: f"{way}: {text}\n{report(model)}")
    return model, results[0]


@pytest.mark.parametrize("way", WAYS)
def test_blocks_that_differ_in_one_way(way):
    # From the fourth call on, a block is watched for changes in the place of most of its guards.
    _, (before, after, *_) = check(way, [0, 1, 0], [(0, 1), (1, 0), (2, 1)], calls=5)
    assert not torch.equal(before[0], after[0])
    if way.startswith(("is", "in ")):  # Here it matters which block is compiled first.
        check(way, [1, 0, 0], [(2, 1)])


@pytest.mark.parametrize("way", ["key of a dict", "is", "Tensor method", "sign of zero"])
def test_the_frames_after_a_graph_break_tell_blocks_apart_too(way):
    check(way, [0, 1, 0], [(0, 1), (1, 0)], graph_break=True)


@settings(max_examples=15, phases=[Phase.generate])
@given(
    st.sampled_from(list(WAYS)),
    st.lists(st.integers(0, 1), min_size=2, max_size=4),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1)), min_size=3, max_size=4),
    st.booleans(),
    st.integers(1, 5),
)
def test_any_blocks_under_any_changes(way, start, changes, graph_break, calls):
    check(way, start, changes, graph_break=graph_break, calls=calls)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["key in a hook", "Tensor method", "sign of zero", "is"])
def test_under_inductor(way):
    check(way, [0, 1, 0], [(0, 1), (1, 0)], backend="inductor")


@pytest.mark.parametrize("way", ["torch function", "sign of zero", "tied lists"])
def test_blocks_that_are_alike_still_share(way, compiles):
    assert compiles(check(way, [0, 1, 0, 1], [])[0]) == [2]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_float_that_keeps_changing(backend, pair):
    def use(block, x):
        return nn.functional.leaky_relu(x, block.limit).clamp(max=block.limit)

    model, eager = pair(nn.Sequential(*(Block(use, None) for _ in range(2))), backend=backend)
    for step in range(3):
        for i, (ours, theirs) in enumerate(zip(model, eager, strict=True)):
            ours.limit = theirs.limit = 0.1 + step * (0.1 + 0.03 * i)
        with torch.no_grad():
            assert_close(model(X), eager(X))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch guards on each float's value")
def test_blocks_that_differ_in_a_factor_share_code(pair, compiles):
    blocks = [Block(lambda block, x: x * (1 - block.scale) / 2, None) for _ in range(8)]
    for depth, block in enumerate(blocks, 2):
        block.scale = 1 / depth
    model, eager = pair(nn.Sequential(*blocks), backend="aot_eager")
    with torch.no_grad():
        assert_close(model(X), eager(X))
    assert compiles(model) == [2]


def test_only_code_that_reads_strides_cares_for_that_of_a_single_row(pair, compiles):
    odd = torch.randn(3, 1).t()
    for use, count in ((lambda block, x: x, 1), (lambda block, x: x * block.row.stride(0), 2)):
        blocks = nn.Sequential(*(Block(use, None) for _ in range(2)))
        model, eager = pair(blocks, dynamic=False)
        for row in (X, odd):
            for block in (*model, *eager):
                block.row = row
            with torch.no_grad():
                assert_close(model[0](row), eager[0](row))
        assert compiles(model) == [count]


CHANGES = {
    "weight": lambda block: setattr(block.linear, "weight", nn.Parameter(torch.ones(3, 3))),
    "data": lambda block: setattr(block.linear.weight, "data", block.linear.weight.data.t()),
    "bias": lambda block: setattr(block.linear, "bias", None),
    "dict of modules": lambda block: block._modules.update(linear=nn.Identity()),
    "__dict__": lambda block: setattr(block, "__dict__", vars(block) | {"use": lambda _, x: -x}),
    "class": lambda block: setattr(block.linear, "__class__", nn.Identity),
    "hook": lambda block: block.linear.register_forward_hook(lambda module, args, y: -y),
    "forward": lambda block: setattr(block.linear, "forward", torch.cos),
    "code": lambda block: setattr(block.use, "__code__", (lambda _, x: x * 3).__code__),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_block_that_has_long_been_the_same(change):
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(Block(lambda block, x: x, None) for _ in range(2)))
        if compiled:
            regional_inductor.compile(model, backend="eager")
        with torch.no_grad():
            before = [model(X) for _ in range(6)]
            CHANGES[change](model[1])
            results.append(model(X))
        assert not torch.equal(before[-1], results[-1])
    assert_close(*results)


def test_a_hook_that_writes_under_its_module(pair):
    seen = {}

    def note(module, args, y):
        seen[module] = y.amax()

    model, eager = pair(nn.Sequential(*(Block(lambda block, x: x, None) for _ in range(3))))
    for block in (*model, *eager):
        block.linear.register_forward_hook(note)
    for x in (X, X * 5, -X):
        model(x), eager(x)
        assert_close(*([seen[block.linear] for block in net] for net in (model, eager)))


def test_a_call_during_another_threads_compile_waits_and_shares_the_code(pair, compiles):
    def backend(graph, inputs):
        if other.ident is None:
            other.start()
            other.join(0.5)
        return graph.forward

    blocks = (Block(lambda block, x: x, None).requires_grad_(False) for _ in range(3))
    (model, eager), results = pair(nn.Sequential(*blocks), backend=backend), []
    other = threading.Thread(target=lambda: results.append(model(X)))
    results.append(model(X))
    other.join()
    assert_close(results, [eager(X)] * 2)
    assert (compiles(model), report(model).groups[0].compiled_calls) == ([1], 6)


def test_blocks_that_wait_for_each_other_do_not_hang(pair):
    barrier = threading.Barrier(2, timeout=60)
    meet = torch.compiler.disable(lambda: barrier.wait())
    warnings.simplefilter("ignore", regional_inductor.RegionalWarning)
    pairs = [
        pair(nn.Sequential(Block(lambda block, x: (meet(), x)[1], None)), blocks=Block)
        for _ in range(2)
    ]
    with ThreadPoolExecutor(2) as pool:
        found = [list(pool.map(lambda net: net(X), nets)) for nets in zip(*pairs, strict=True)]
    assert_close(*found)


def test_threads_generate_on_a_cold_model(pair, llama, compiles):
    model, eager = pair(llama(2), backend="aot_eager")
    prompts = [torch.arange(1, 4 + n)[None] for n in range(4)]
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: model.generate(prompt, **settings), prompts))
    assert_close(found, [eager.generate(prompt, **settings) for prompt in prompts])
    assert compiles(model)[0] <= 4


def test_a_region_is_compiled_again_for_another_matmul_precision(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    seen = []

    def compiler(graph, inputs):
        seen.append(torch.get_float32_matmul_precision())
        return graph

    layer = region(lambda x: x @ x, forward=compiler)
    compiled = torch.compile(lambda x: layer(x) + 1, backend="regional")
    for precision in ("high", "highest", "medium", "high"):
        torch.set_float32_matmul_precision(precision)
        compiled(torch.ones(2, 2))
    assert seen == ["high", "highest", "medium"]


def float32_part(block, x):
    with torch.autocast("cpu", enabled=False):
        return (x.float() @ block.linear.weight.t()).softmax(-1)


def clone_then_write(block, x):
    y = x.clone() * block.linear.bias
    x.mul_(3)
    return y


@pytest.mark.parametrize("how", ["blocks", "marked", "marked, own compiler"])
@pytest.mark.parametrize("use", [float32_part, clone_then_write])
def test_gradients_that_aot_autograd_gets_wrong(use, how):
    block = Block(None, None)
    block.forward = types.MethodType(use, block)
    block.linear.bias.requires_grad_(use is clone_then_write)
    weight = block.linear.weight if use is float32_part else block.linear.bias

    def gradient(function):
        with torch.autocast("cpu"):
            y = function(X.clone())
        return torch.autograd.grad((y * X).sum(), weight)

    expected = gradient(block)
    if how == "blocks":
        compiled = regional_inductor.compile(nn.Sequential(block), blocks=Block)
    else:
        own = {"forward": lambda graph, _: graph, "backward": None} if "own" in how else {}
        compiled = torch.compile(region(block, **own), backend="regional")
    assert_close(gradient(compiled), expected)
