"""Whatever Python state a captured function reads is followed, or the function is refused."""

# ruff: noqa: F401 (the programs below use these modules)
import argparse
import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from npugraph_backend import CaptureError, SkipWarning, capture, npugraphify, report

pytestmark = pytest.mark.filterwarnings("error::npugraph_backend.SkipWarning")
X = torch.tensor([1.0, -2.0])


@pytest.fixture(params=["c++", "python"])
def either_check(request, monkeypatch):
    npugraphify(lambda a: [a[0] + 1])([X])  # This loads the C++.
    if request.param == "python":
        monkeypatch.setattr("npugraph_backend._capture.guards.native_guard_check", lambda: None)


def program(source):
    """The globals of a small program of the user's."""
    module = types.ModuleType("program")
    vars(module).update({k: v for k, v in globals().items() if not k.startswith(("_", "@"))})
    exec(source, vars(module))
    return vars(module)


MODULE = "class M(nn.Module):\n  k = 2.0\n  def forward(self, x): return {}\nf = M()\n"
# For each, a program that defines `f`, and a change after which `f` gives another result.
FOLLOWED = {
    "global under a decorator": ("k = 2\nf = torch.no_grad()(lambda x: x * k)", "k = 3"),
    "global in a generator": ("k = 2\nf = lambda x: sum(x * k for _ in 'ab')", "k = 3"),
    "global in a helper": ("k = 2\ng = lambda x: x * k\nf = lambda x: g(x)", "k = 3"),
    "global in forward": ("t = 2\n" + MODULE.format("x * t"), "t = 3"),
    "globals()": ("k = 2\nn = 'k'\nf = lambda x: x * globals()[n]", "k = 3"),
    "sign of zero": ("k = 0.0\nf = lambda x: 1 / (x * k)", "k = -0.0"),
    "partial": ("f = functools.partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 3"),
    "default": ("def f(x, k=2): return x * k", "f.__defaults__ = (3,)"),
    "reloaded code": ("def f(x): return x * 2", "f.__code__ = (lambda x: x * 3).__code__"),
    "class default, shadowed": (MODULE.format("x * self.k"), "f.k = 3.0"),
    "class default, changed": (MODULE.format("x * self.k"), "M.k = 3.0"),
    "method replaced": (MODULE.format("x * 2"), "M.forward = lambda self, x: -x"),
    "forward set": (MODULE.format("x * 2"), "f.forward = torch.neg"),
    "class replaced": (MODULE.format("x * 2"), "f.__class__ = nn.Tanh"),
    "private attribute": (MODULE.format("x * self._k") + "f._k = 2", "f._k = 3"),
    "missing attribute": (MODULE.format("x * getattr(self, 'j', 1)"), "f.j = 3"),
    "computed name": (MODULE.format("x * getattr(self, f'k{x.dim()}')") + "f.k1 = 2", "f.k1 = 3"),
    "computed name, missing": (MODULE.format("x * getattr(self, f'k{x.dim()}', 1)"), "f.k1 = 3"),
    "computed name, wrapped": (
        MODULE.format("x * getattr(\nself.c,\n'k' + str(x.dim()))")
        + "f.c = argparse.Namespace(k1=2)",
        "f.c.k1 = 3",
    ),
    "vars()": (
        "c = types.SimpleNamespace(k=2)\nf = lambda x: x * sum(vars(c).values())",
        "c.k = 3",
    ),
    "property": (
        "class C:\n  k = property(lambda self: self._k)\nc = C()\nc._k = 2\nf = lambda x: x * c.k",
        "c._k = 3",
    ),
    "slots": (
        "C = dataclasses.make_dataclass('C', ['k'], slots=True)\nc = C(2)\nf = lambda x: x * c.k",
        "c.k = 3",
    ),
    "callable object": (
        "class C:\n  def __call__(self, x): return x * self.k\nf = C()\nf.k = 2",
        "f.k = 3",
    ),
    "dict entry": ("d = {'a': {'k': 2}}\nf = lambda x: x * d['a']['k']", "d['a']['k'] = 3"),
    "new dict entry": ("d = {}\nf = lambda x: x * d.get('k', 2)", "d['k'] = 3"),
    "dict order": ("d = {1: 0, 2: 0}\nf = lambda x: x * list(d)[0]", "d[1] = d.pop(1)"),
    "OrderedDict order": (
        "d = collections.OrderedDict({1: 0, 2: 0})\nf = lambda x: x * list(d)[0]",
        "d.move_to_end(1)",
    ),
    "UserDict": ("d = collections.UserDict(k=2)\nf = lambda x: x * d['k']", "d['k'] = 3"),
    "tensor in a list": ("w = [X + 1]\nf = lambda x: x * w[0]", "w[0] = X + 2"),
    "list grows": ("w = []\nf = lambda x: x * len(w)", "w.append(0)"),
    "set": ("s = {1}\nf = lambda x: x * (1 in s)", "s.symmetric_difference_update({1, 2})"),
    "deque": ("q = collections.deque([2], 1)\nf = lambda x: x * q[0]", "q.append(3)"),
    "array": ("a = np.array([2.0])\nf = lambda x: x * float(a[0])", "a[0] = 3"),
    "attribute of a tensor": ("w = X + 1\nw.k = 2\nf = lambda x: x * w.k", "w.k = 3"),
    "weak reference": (
        "c = argparse.Namespace(k=2)\nr = weakref.ref(c)\nf = lambda x: x * r().k",
        "c.k = 3",
    ),
    "cached object": (
        "get = functools.cache(lambda: argparse.Namespace(k=2))\nf = lambda x: x * get().k",
        "get().k = 3",
    ),
    "another module": (
        "m = types.ModuleType('m')\nm.k = 2\nf = lambda x: x * m.k",
        "m.k = 3",
    ),
    "ContextVar": ("v = contextvars.ContextVar('v')\nf = lambda x: x * v.get(2)", "v.set(3)"),
    "thread-local": ("t = threading.local()\nt.k = 2\nf = lambda x: x * t.k", "t.k = 3"),
    "environment": ("f = lambda x: x * int(os.getenv('SCALE'))", "os.environ['SCALE'] = '3'"),
    "asdict": (
        "c = dataclasses.make_dataclass('C', ['k'])(2)\n"
        "f = lambda x: x * sum(dataclasses.asdict(c).values())",
        "c.k = 3",
    ),
    "match": (
        "C = dataclasses.make_dataclass('C', ['k'])\nc = C(2)\n"
        "def f(x):\n  match c:\n    case C(k=2): return x * 2\n  return x * 3",
        "c.k = 3",
    ),
    "event": ("e = threading.Event()\nf = lambda x: x * e.is_set()", "e.set()"),
    "new attribute of a module": (
        "m = types.ModuleType('m')\nf = lambda x: x * getattr(m, 'k', 2)",
        "m.k = 3",
    ),
    "shape of an unused tensor": ("w = X + 1\nf = lambda x: x * len(w)", "w.data = torch.ones(3)"),
    "requires_grad": (
        "w = nn.Parameter(X + 1)\nf = lambda x: x * w.detach() * w.requires_grad",
        "w.requires_grad_(False)",
    ),
    "a setting named like seeding": (
        "c = argparse.Namespace(manual_seed=2)\nf = lambda x: x * c.manual_seed",
        "c.manual_seed = 3",
    ),
    "beside an unrelated iterator": (
        MODULE.format("x.data * next(iter([self.k]))")
        + "f.loader = argparse.Namespace(data=iter(''))",
        "f.k = 3.0",
    ),
    "hook swapped": (
        "f = nn.Tanh()\nh = f.register_forward_hook(lambda m, a, y: y + 1)",
        "h.remove(); f.register_forward_hook(lambda m, a, y: y - 1)",
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_change_is_followed(name, either_check, monkeypatch):
    monkeypatch.setenv("SCALE", "2")
    source, change = FOLLOWED[name]
    scope = program(source)
    captured = capture(scope["f"], X)
    before = scope["f"](X)
    assert_close([captured(X), captured(X)], [before] * 2)
    assert report().replays == 1
    exec(change, scope)
    assert not torch.equal(scope["f"](X), before)
    assert_close([captured(X), captured(X)], [scope["f"](X)] * 2)


def test_a_hook_for_all_modules_and_a_patched_function_are_followed(monkeypatch):
    model = nn.ReLU()
    captured = capture(model, X)
    captured(X)
    with nn.modules.module.register_module_forward_hook(lambda m, a, y: y + 1):
        assert captured(X).tolist() == [2, 1]
    monkeypatch.setattr(nn.functional, "relu", lambda x, inplace: -x)
    assert captured(X).tolist() == [-1, 2]


def test_state_that_is_not_read_costs_no_trace(either_check):
    scope = program(
        "class Agent:\n"
        "  def act(self, x):\n"
        "    if self.verbose:\n"
        "      print(self.steps)\n"
        "    return x * self.gain\n"
        "agent = Agent()\n"
        "agent.verbose, agent.steps, agent.gain, agent.history = False, 0, 0.5, []"
    )
    agent = scope["agent"]
    captured = capture(agent.act, X)
    for step in range(12):
        agent.steps, agent.gain = step, float("0.5")
        agent.history.append(captured(X))
        setattr(agent, f"mark_{step}", True)
    assert (report().recordings, report().replays) == (1, 11)


CONTAINERS = {
    "attribute": (lambda v: argparse.Namespace(v=v), "{}.v"),
    "dict": (lambda v: {"v": v}, "{}['v']"),
    "list": (lambda v: [0, v], "{}[1]"),
    "defaultdict": (lambda v: collections.defaultdict(int, v=v), "{}['v']"),
    "module": (lambda v: vars(m := nn.Module()).update(_v=v) or m, "{}._v"),
    "closure": (lambda v: lambda: v, "{}.__closure__[0].cell_contents"),
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(list(CONTAINERS)), min_size=1, max_size=5), st.data())
def test_a_change_at_any_depth_is_followed(kinds, data):
    def nest(kinds, value):
        return functools.reduce(lambda v, kind: CONTAINERS[kind][0](v), reversed(kinds), value)

    def path(kinds):
        return functools.reduce(lambda text, kind: CONTAINERS[kind][1].format(text), kinds, "root")

    scope = program(
        f"f = lambda x: x * {path(kinds)}".replace(".__closure__[0].cell_contents", "()")
    )
    scope["root"] = nest(kinds, 2)
    captured = capture(scope["f"], X)
    assert_close(captured(X), X * 2)
    depth = data.draw(st.integers(0, len(kinds)))
    exec(f"{path(kinds[:depth])} = new", scope, scope.update(new=nest(kinds[depth:], 3)))
    assert_close(captured(X), X * 3)


# For each: a program, the error, and what must hold afterwards.
REFUSED = {
    "seed": (
        "def f(x): torch.manual_seed(5); return x",
        "random seed",
        "torch.initial_seed() == 0",
    ),
    "seed by another name": ("s = torch.manual_seed\nf = lambda x: s(5) and x", "random seed", "1"),
    "generator": ("f = lambda x: torch.Generator().manual_seed(1) and x", "random seed", "1"),
    "Python's random": ("f = lambda x: x * (random.random() < 2)", "changes 'random'", "1"),
    "NumPy's random": ("f = lambda x: x * np.random.rand()", "changes", "1"),
    "NumPy's generator": (
        "g = np.random.default_rng()\nf = lambda x: x * g.random()",
        "changes",
        "1",
    ),
    "clock": ("f = lambda x: x * (time.time() > 0)", r"reads time\(\)", "1"),
    "iterator": ("i = itertools.repeat(2)\nf = lambda x: x * next(i)", "an iterator", "1"),
    "iterator in a loop": (
        "i = itertools.repeat(2)\nf = lambda x: x * sum(itertools.islice(i, 2))",
        "an iterator",
        "1",
    ),
    "file": (
        "import pathlib\nf = lambda x: x * pathlib.Path('a').exists()",
        "pathlib's exists",
        "1",
    ),
    "queue": (
        "import queue\nq = queue.Queue()\nf = lambda x: q.put(1) or x",
        "which a replay would not",
        "q.empty()",
    ),
    "array": ("a = np.zeros(1)\ndef f(x):\n  a[0] += 1\n  return x", "changes 'a'", "a[0] == 0"),
    "attribute of a function": (
        "def f(x):\n  if not hasattr(f, 't'): f.t = torch.ones(2)\n  return x * f.t",
        "assigns to 't'",
        "not hasattr(f, 't')",
    ),
    "hook collects": (
        "seen = []\nf = nn.Tanh()\nf.register_forward_hook(lambda m, a, y: seen.append(y))",
        "changes 'seen'",
        "seen == []",
    ),
    "result kept once": (
        "d = {}\ndef f(x):\n  d.setdefault('first', x * 2)\n  return x",
        "changes 'd'",
        "d == {}",
    ),
    "global counter": ("n = 0\ndef f(x):\n  global n; n += 1\n  return x", "to 'n'", "n == 0"),
    "class counter": (
        "class C: n = 0\ndef f(x):\n  C.n += 1\n  return x",
        "assigns to 'n'",
        "C.n == 0",
    ),
    "first call differs": (
        "w, done = X * 0, []\ndef f(x):\n  if not done: w.copy_(x); done.append(1)\n  return x + w",
        "changes 'done'",
        "done == []",
    ),
    "previous input": (
        "c = argparse.Namespace(last=X * 0)\n"
        "def f(x):\n  y, c.last = x - c.last, x * 1\n  return y",
        "assigns to 'last'",
        "c.last.tolist() == [0, 0]",
    ),
    "determinism": (
        "def f(x):\n  torch.use_deterministic_algorithms(True)\n"
        "  try: return x * 2\n  finally: torch.use_deterministic_algorithms(False)",
        "determinism",
        "1",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_effect_is_refused_and_undone(name):
    source, error, afterwards = REFUSED[name]
    scope, before = program(source), (sys.gettrace(), random.getstate())
    with pytest.raises(CaptureError, match=error):
        capture(scope["f"], X)
    assert eval(afterwards, scope) and (sys.gettrace(), random.getstate()) == before


def test_a_write_to_an_argument_is_refused():
    def step(x, state):
        state["h"] = state["h"] + x
        return state["h"]

    with pytest.raises(CaptureError, match="among its arguments"):
        capture(step, X, {"h": X})


def test_equal_values_may_be_stored_again():
    scope = program(
        "c = argparse.Namespace()\n"
        "def f(x):\n  c.shape, c.device, c.sizes = x.shape, x.device, [len(x)]\n  return x * 2"
    )
    captured = capture(scope["f"], X)
    assert_close([captured(X), captured(X)], [X * 2] * 2)
    assert (scope["c"].sizes, report().replays) == ([2], 1)


@pytest.mark.parametrize(
    "source",
    [
        "net, o = nn.Tanh(), {}\nnet.register_forward_hook(lambda m, a, y: o.update(a=y))\n"
        "def f(x):\n  o.clear(); net(x)\n  return o['a'] * 2",
        "c = argparse.Namespace()\ndef f(x):\n  c.parts = [x * 2, -x]\n  return sum(c.parts)",
        "net = nn.utils.parametrizations.weight_norm(nn.GRU(2, 2), 'weight_hh_l0')\n"
        "f = lambda x: net(x[None])[0]",
    ],
)
def test_scratch_state_gets_a_warning(source):
    f = program(source)["f"]
    with pytest.warns(SkipWarning, match="does not update"):
        captured = capture(f, X)
    assert_close([captured(X), captured(-X)], [f(X), f(-X)])
    assert report().replays == 1


def test_a_cache_may_be_filled():
    scope = program("d = {}\nf = lambda x: x * d.setdefault('k', 2)")
    captured = capture(scope["f"], X)
    assert_close([captured(X), captured(X)], [X * 2] * 2)
    assert (scope["d"], report().replays) == ({"k": 2}, 1)


def test_a_tensor_that_is_kept_for_inspection_is_assigned_by_each_call():
    model, kept = nn.Sequential(nn.Tanh(), nn.ReLU()), {}
    model[0].register_forward_hook(lambda m, a, y: kept.update(tanh=y))
    model(X)
    captured = capture(model, X)
    for x in torch.randn(3, 2):
        assert_close((captured(x), kept["tanh"]), (x.tanh().relu(), x.tanh()))
    assert report().replays == 2


def test_printing_gets_a_warning():
    with pytest.warns(SkipWarning, match="does not print"):
        capture(lambda x: print(x.shape) or x * 2, X)


def test_adapters_are_disabled_and_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(2, 2)), config).eval()
    captured = capture(model, X)
    for _ in range(2):
        assert_close(captured(X), model(X))
        with model.disable_adapter():
            assert_close(captured(X), model(X))
    assert (report().recordings, report().replays) == (2, 2)
    model.merge_adapter()
    assert_close(captured(X), model(X))


def test_a_transformers_config_is_followed():
    hf = pytest.importorskip("transformers")
    config = hf.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, use_cache=False)
    model, ids = hf.GPT2Model(config).eval(), torch.ones(1, 2, dtype=torch.long)
    captured = capture(model, ids)
    assert type(captured(ids)) is not tuple
    model.config.return_dict = False
    assert type(captured(ids)) is type(model(ids)) is tuple


def test_an_old_trace_keeps_no_replaced_weight_alive():
    model = nn.Sequential(nn.Linear(2, 2))
    captured, weight = capture(model, X), weakref.ref(model[0].weight)
    captured(X)
    model[0] = nn.Linear(2, 2)
    captured(X)
    gc.collect()
    assert weight() is None
