"""Effects, mutation and metadata. Where torch calls its own helper, ours is put in its place."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import graph_capture_wrappers, graph_compile
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.proxy_tensor import make_fx

import aot_utils

from .support import aot_graphs, aten, heard, shout


def noisy(x):
    return shout(shout(x, "one").sin(), "two")


@torch.compiler.nested_compile_region
def region(x):
    return shout(x, "inner").cos()


def with_regions(x):
    return region(region(shout(x, "outer")))


def test_effects_are_distinguished_from_other_nodes():
    gm, _ = aot_graphs(with_regions, torch.ones(2))["inference"]
    effects = [node for node in gm.graph.nodes if aot_utils.is_with_effects(node)]
    assert [node.target.name() for node in effects] == ["with_effects", *["invoke_subgraph"] * 2]
    packet = torch.ops.aot_utils_tests.shout
    for op, expected in ((packet, effects[:1]), (packet.default, effects[:1]), (aten.cos, [])):
        assert [n for n in gm.graph.nodes if aot_utils.is_with_effects_op(n, op)] == expected


def test_tokens_leave_the_forward_and_the_backward():
    graphs = aot_graphs(noisy, torch.ones(2, requires_grad=True))
    (fw, fw_inputs), (bw, bw_inputs) = graphs["forward"], graphs["backward"]
    expected = fw(*fw_inputs)[1:], bw(*bw_inputs)[:-1]
    counts = SimpleNamespace(tokens={"ordered": None}, num_backward_tokens=1)
    inner = SimpleNamespace(static_input_indices=[1])
    aot_utils.unlift_tokens(fw, counts, None, bw, inner_meta=inner)
    assert inner.static_input_indices == [0]
    heard.clear()
    torch.testing.assert_close((fw(*fw_inputs[1:]), bw(*bw_inputs[:-1])), expected)
    assert heard == ["one", "two", "back", "back"]
    assert (counts.tokens, counts.num_backward_tokens) == ({}, 0)
    code = fw.code
    aot_utils.unlift_tokens(fw)
    assert fw.code == code


def test_a_wrong_count_of_tokens_changes_nothing():
    graphs = aot_graphs(noisy, torch.ones(2, requires_grad=True))
    fw, bw = graphs["forward"][0], graphs["backward"][0]
    code, counts = str(fw.graph), SimpleNamespace(tokens={"ordered": None}, num_backward_tokens=2)
    with pytest.raises(ValueError, match=r"backward graph takes 1 tokens .* counts 2"):
        aot_utils.unlift_tokens(fw, counts, None, bw)
    assert (str(fw.graph), len(counts.tokens)) == (code, 1)


def test_tokens_leave_subgraphs():
    x = torch.ones(2)
    gm, _ = aot_graphs(with_regions, x)["inference"]
    aot_utils.unlift_tokens(gm)
    heard.clear()
    (result,) = gm(x)
    assert heard == ["outer", "inner", "inner"]
    torch.testing.assert_close(result, with_regions(x))
    assert all(len(m.graph.find_nodes(op="placeholder")) == 1 for m in gm.modules())


def test_inductor_compiles_what_unlift_tokens_leaves(monkeypatch):
    spy = mock.Mock(wraps=aot_utils.unlift_tokens)
    monkeypatch.setattr(graph_compile, "unlift_tokens", spy)
    x = torch.ones(2, requires_grad=True)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(lambda x: shout(shout(x, "one"), "two"))(x).sum().backward()
    assert (spy.call_count, heard) == (1, ["one", "two", "back", "back"])
    assert x.grad.tolist() == [1, 1]


def test_gradients_of_mutated_inputs(monkeypatch):
    made = []

    def fresh_input(index, tensor, meta):
        result = aot_utils.maybe_to_fresh_input(index, tensor, meta)
        made.append("same" if result is tensor else "view" if result._is_view() else "clone")
        return result

    def f(overwritten, reshaped, plain):
        return overwritten.mul_(3).sin().sum() + (reshaped.t_()[0] * 2).sum() + plain.sum()

    def gradients(function):
        leaves = [torch.arange(4.0).view(2, 2).requires_grad_() for _ in range(3)]
        return torch.autograd.grad(function(*(leaf * 1 for leaf in leaves)), leaves)

    monkeypatch.setattr(graph_capture_wrappers, "maybe_to_fresh_input", fresh_input)
    compiled = torch._functorch.aot_autograd.aot_function(
        f, aot_utils.make_boxed_compiler(lambda gm, _: gm)
    )
    torch.testing.assert_close(gradients(compiled), gradients(f))
    assert made[:3] == ["clone", "view", "same"]


def test_metadata_mutation_in_any_form():
    contains = aot_utils.contain_metadata_mutation_ops
    direct = make_fx(lambda x: x.clone().t_())(torch.ones(2, 2))
    assert contains(direct)
    assert contains(fx.symbolic_trace(lambda x: aten.unsqueeze_(x, 0)))
    assert contains(fx.symbolic_trace(lambda x: x.squeeze_()))
    functional, _ = aot_graphs(lambda x: x.clone().t_().add_(1), torch.ones(2, 2))["inference"]
    assert not contains(functional)
    assert not contains(fx.symbolic_trace(lambda x: x.add_(1).t().numpy()))
    functional.inner = direct
    assert contains(functional)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total = self.total + x
        return x * 2


def test_export_with_our_hook(monkeypatch):
    hook = mock.Mock(wraps=aot_utils.register_buffer_assignment_hook)
    monkeypatch.setattr("torch.export._trace.register_buffer_assignment_hook", hook)
    x = torch.ones(2)
    program = torch.export.export(Counter(), (x,), strict=False).module()
    assert hook.call_args.args[1] == {"total": "add"}
    program(x * 3)
    assert program.total.tolist() == [3, 3]


def test_the_root_module_of_an_export(monkeypatch):
    roots = []

    def flattened(*args):
        flat_fn, thunk = aot_utils.create_tree_flattened_fn(*args)
        roots.append(aot_utils.root_module_when_exporting_non_strict(flat_fn))
        return flat_fn, thunk

    monkeypatch.setattr("torch.export._trace.create_tree_flattened_fn", flattened)
    model = Counter()
    torch.export.export(model, (torch.ones(2),), strict=False)
    assert roots == [model]
    assert aot_utils.root_module_when_exporting_non_strict(lambda: None) is None


def test_a_buffer_set_to_none_or_outside_a_trace_has_no_entry():
    module, other, assigned = Counter(), Counter(), {}
    # Torch's own hook stays behind after an export that has failed.
    before = dict(nn.modules.module._global_buffer_registration_hooks)

    def f(x):
        other.total = x - 1
        module.total = x + 1
        assert assigned == {"total": "add"}
        module.total = None
        return x

    with aot_utils.register_buffer_assignment_hook(module, assigned):
        make_fx(f, tracing_mode="fake")(torch.ones(2))
        assert (assigned, module.total) == ({}, None)
        module.total = torch.ones(2)
    assert (assigned, module.total.tolist()) == ({}, [1, 1])
    assert nn.modules.module._global_buffer_registration_hooks == before


def test_backward_nodes_learn_of_their_forward_nodes():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Tanh()

        def forward(self, x):
            y = self.first(x)
            with fx.traceback.annotate({"part": "plain"}):
                y = y.sin()
            return quiet(y)

    @torch.compiler.nested_compile_region
    def quiet(x):
        return x.erf()

    backward = []

    def partition(joint, *args, **kwargs):
        for module in joint.modules():
            backward.extend(
                n for n in module.graph.nodes if n.meta.get("partitioner_tag") == "is_backward"
            )
        for node in backward:
            for key in ("fwd_nn_module_stack", "fwd_source_fn_stack", "custom", "stack_trace"):
                node.meta.pop(key, None)
        aot_utils.copy_fwd_metadata_to_bw_nodes(joint)
        return default_partition(joint, *args, **kwargs)

    backend = aot_autograd(
        fw_compiler=aot_utils.make_boxed_compiler(lambda gm, _: gm), partition_fn=partition
    )
    torch.compile(Model(), backend=backend)(torch.ones(2, requires_grad=True))
    meta = {node.target: node.meta for node in backward}
    ((path, _),) = meta[aten.tanh_backward.default]["fwd_nn_module_stack"].values()
    assert "first" in path
    assert meta[aten.cos.default]["custom"] == {"part": "plain"}
    assert meta[aten.cos.default]["fwd_source_fn_stack"][-1][1] == "sin"
    assert "y.sin()" in meta[aten.cos.default]["stack_trace"]
