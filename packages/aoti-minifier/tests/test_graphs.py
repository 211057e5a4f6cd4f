"""Programs taken apart and written as source give what they gave before. Nothing is compiled."""

import ast
import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from aoti_minifier._case.case import Case, Setup
from aoti_minifier._case.graph import Graph, Node, Ref, walk
from aoti_minifier._case.script import forward_source, program_source, repro_source
from aoti_minifier._search import edits, shapes
from aoti_minifier._torch import from_fx
from aoti_minifier._torch.values import Store
from aoti_minifier._worker import final_program


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.total = nn.Buffer(torch.ones(8))
        self.table = torch.arange(8.0)

    def forward(self, batch, *, scale, times):
        self.total.add_(batch["x"].sum(0))
        hidden = self.second(self.first(batch["x"]) * batch["masks"][0]) * self.table
        return {"y": hidden * self.total * scale * times, "none": None}


def branches(x):
    return torch.cond(x.sum() > 0, lambda t: t.sin().relu().exp(), lambda t: t.cos(), (x,)) * 2


def loop(x):
    state = (torch.tensor(0), x)
    return torch.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t * 2), state)[1]


def contexts(x):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        y = x @ x.t()
        with torch.autocast("cpu", enabled=False):
            z = x @ x.t()
    return y, z


def odd_constants(x):
    low, _, high = x.split(2, dim=1)
    values, order = x.masked_fill(x > 1, float("-inf")).sort(1)
    return torch.cat([high, low]).to(torch.float64), values[:, 1:], order[torch.tensor([0, 2])]


def export(function, *args, dynamic=None):
    return torch.export.export(Call(function), args, dynamic_shapes=dynamic and (dynamic,))


def stateful():
    batch = {"x": torch.randn(5, 8), "masks": [torch.rand(5, 1)]}
    return torch.export.export(Stateful(), (batch,), {"scale": torch.rand(8), "times": 3})


def gpt2():
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=1, n_head=2, n_embd=12, vocab_size=40, use_cache=False))
    return torch.export.export(model.eval(), (torch.randint(40, (3, 5)),), {"return_dict": False})


PROGRAMS = {
    "stateful": stateful,
    "functional": lambda: stateful().run_decompositions(),
    "cond": lambda: export(branches, torch.rand(4, 6)),
    "while_loop": lambda: export(loop, torch.rand(4, 6)),
    "contexts": lambda: export(contexts, torch.rand(4, 6)),
    "odd_constants": lambda: export(odd_constants, torch.randn(7, 6)),
    "dynamic": lambda: export(
        lambda x: x.sin().view(x.shape[0] * 2, -1).cos(),
        torch.rand(7, 6),
        dynamic=({0: Dim("rows", max=99)},),
    ),
    "data_dependent": lambda: export(lambda x: x[x > 0].sin().sum(), torch.randn(7, 6)),
    "strided": lambda: export(
        lambda x, y: x.as_strided((2, 2), (1, 9)) + y.sum(),
        torch.rand(9, 9).t()[1:],
        torch.rand(1, 50).expand(3, 50),
    ),
    "gpt2": gpt2,
}


class Workbench:
    def __init__(self, folder, name):
        torch.manual_seed(0)
        self.folder, self.store = folder, Store(folder / "data")
        self.program = PROGRAMS[name]()
        self.graph = from_fx.read_program(self.program, self.store, ())
        self.seen = {}

        def observe(name, value):
            if isinstance(value, torch.Tensor) and name not in self.graph.inputs():
                self.seen[name] = value.clone()
                self.graph.values[name] = self.store.put(name, value, self.graph.values[name])

        source = self.define(self.graph, observe)
        source["Repro"]()(*source["inputs"]())

    def define(self, graph, observe=None):
        text = program_source(Case(Setup(), graph), observed=bool(observe))
        (self.folder / "repro.py").write_text(text)
        return runpy.run_path(str(self.folder / "repro.py"), {"observe": observe})

    def export(self, graph):
        return self.define(graph)["export"]()

    def run(self, graph):
        return run(self.export(graph))


def run(program):
    args, kwargs = program.example_inputs
    return [x for x in pytree.tree_leaves(program.module()(*args, **kwargs)) if x is not None]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    made = {}
    return lambda name: (
        made.get(name) or made.setdefault(name, Workbench(tmp_path_factory.mktemp(name), name))
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_source_gives_what_the_program_gives(bench, name):
    work = bench(name)
    torch.testing.assert_close(work.run(work.graph), run(work.program), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gpt2", "odd_constants", "dynamic", "contexts"])
@settings(max_examples=8)
@given(data=st.data())
def test_any_part_of_a_graph_gives_the_values_that_the_whole_had(bench, name, data):
    work = bench(name)
    names = [node.name for node in work.graph.nodes if work.graph.tensor(node.results[0])]
    part = edits.keep(work.graph, data.draw(st.sets(st.sampled_from(names), min_size=1)))
    torch.testing.assert_close(work.run(part), [work.seen[name] for name in part.outputs])


def test_a_cut_keeps_dynamic_dimensions_and_strides(bench):
    work = bench("dynamic")
    program = work.export(edits.keep(work.graph, {"cos"}))
    assert program.module()(torch.ones(20, 3)).shape == (20, 3)
    work = bench("strided")
    x, y = work.export(work.graph).example_inputs[0]
    assert (x.stride(), x.storage_offset(), y.stride()) == ((1, 9), 1, (0, 1))


def test_a_value_made_of_weights_stays_a_constant_when_it_is_cut_off(bench):
    work = bench("gpt2")
    roles = {t.role for t in edits.keep(work.graph, {"embedding_1"}).inputs().values()}
    assert roles == {"parameter", "constant"}


def test_tied_weights_are_stored_once(bench):
    shapes = [t.shape for t in bench("stateful").graph.inputs().values()]
    assert shapes.count((8, 8)) == 1


def test_a_branch_can_be_inlined_or_reduced(bench):
    work = bench("cond")
    taken, other = edits.inlined(work.graph)
    x = work.program.example_inputs[0][0]
    torch.testing.assert_close(work.run(taken), [x.sin().relu().exp() * 2])
    torch.testing.assert_close(work.run(other), [x.cos() * 2])
    lacking = {
        frozenset({n.op for n in walk(work.graph.nodes)} - {n.op for n in walk(g.nodes)}): g
        for g in edits.reduced_bodies(work.graph)
    }
    without_sin = lacking[frozenset({"aten.sin.default"})]
    torch.testing.assert_close(work.run(without_sin), [x.relu().exp() * 2])


def test_a_size_shrinks_in_inputs_and_shape_arguments_together(bench):
    work = bench("gpt2")
    for change, shape in (({3: 2}, (2, 5, 12)), ({6: 2}, (3, 5, 4))):
        found = set()
        for graph in shapes.resized(work.graph, change):
            try:
                found.add(work.run(graph)[0].shape)
            except (RuntimeError, IndexError):
                continue
        assert shape in found


def test_plain_spellings_export_the_same_graph(bench):
    work = bench("odd_constants")
    plain = final_program.with_public_calls(work.graph, work.export)
    text = "\n".join(forward_source(plain))
    assert "torch.sort(" in text
    assert text.count("torch.ops") < len(plain.nodes) / 2
    assert "test_graphs.py:" in text
    torch.testing.assert_close(work.run(plain), run(work.program))


@given(st.text())
def test_text_of_the_user_stays_text(text):
    def tree(source, path):
        node = Node("y", "op", "f({args})", (Ref("x"),), results=("y",), source=source)
        case = Case(Setup(paths=(path,)), Graph((node,), ("y",), {}))
        return ast.parse(repro_source(case, source).encode())

    written = tree(f"coding: {text}", text)
    [constant] = [n for n in ast.walk(written.body[2]) if isinstance(n, ast.Constant)]
    assert constant.value == text
    constant.value = ""
    assert ast.dump(written) == ast.dump(tree("", ""))


@pytest.mark.parametrize(
    "folder",
    [
        "torch",
        "torch/_experiments",
        "torch/nn",
        "envs/torch/site-packages/shop",
        "aoti_minifier",
    ],
)
def test_source_lines_under_a_folder_with_a_familiar_name(tmp_path, folder):
    file = tmp_path / folder / "net.py"
    file.parent.mkdir(parents=True)
    file.write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x)\n"
        "        return torch.nn.functional.relu(y)\n"
    )
    program = torch.export.export(runpy.run_path(str(file))["Net"](2, 2), (torch.ones(2),))
    graph = from_fx.read_program(program, Store(tmp_path), ())
    assert [node.source for node in graph.nodes] == [
        "net.py:4: y = super().forward(x)",
        "net.py:5: return torch.nn.functional.relu(y)",
    ]
