import traceback

import pytest
import torch
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

import aot_utils
from aot_utils import call_func_at_runtime_with_args, make_boxed_compiler, make_boxed_func

from .support import alive_at_last_operator, aot_graphs


@pytest.mark.parametrize(
    ("compiler", "alive"),
    [
        (lambda gm, _: gm, 1),
        (lambda gm, _: gm.forward, 1),
        (boxed_nop, 1),
        (make_boxed_compiler(lambda gm, _: gm), 1),
        (lambda gm, _: lambda *args: gm(*args), 20),
    ],
    ids=["module", "forward", "boxed", "twice", "other"],
)
def test_saved_tensors_are_released_as_the_backward_runs(compiler, alive):
    assert alive_at_last_operator(aot_autograd(fw_compiler=make_boxed_compiler(compiler))) == alive


def test_a_boxed_graph_gives_the_same_and_leaves_the_module_alone():
    layer = nn.Linear(3, 3)
    for gm, inputs in aot_graphs(
        lambda x: layer(x) * torch.tensor([1.0, 2, 3]), torch.ones(3)
    ).values():
        code, args = gm.code, list(inputs)
        torch.testing.assert_close(make_boxed_func(gm)(args), gm(*inputs))
        assert (args, gm.code) == ([], code)
        with pytest.raises(TypeError, match=f"list of {len(inputs)} inputs, not of 0"):
            make_boxed_func(gm)([])


def test_a_boxed_graph_sees_the_modules_present_attributes_and_hooks():
    gm = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))
    boxed, x = make_boxed_func(gm), torch.ones(2)
    setattr(gm, "0", nn.Tanh())
    assert torch.equal(boxed([x]), x.tanh())
    gm.register_forward_hook(lambda module, args, result: -result)
    assert torch.equal(make_boxed_func(gm)([x]), -x.tanh())


def test_graphs_with_defaults_awkward_names_or_nested_arguments():
    def f(boxed_args, getitem, scale=3):
        return boxed_args - getitem * scale

    assert make_boxed_func(fx.symbolic_trace(f))([7, 2]) == 1
    assert (
        make_boxed_func(fx.symbolic_trace(lambda boxed_args, getitem: boxed_args - getitem))([7, 2])
        == 5
    )

    class Nested(nn.Module):
        def forward(self, pair):
            return {"sum": pair[0] + pair[1]}

    pair = torch.ones(1), torch.ones(1)
    assert make_boxed_func(torch.export.export(Nested(), (pair,)).module())([pair]) == {"sum": 2}


def test_an_error_in_a_boxed_graph_shows_its_line():
    with pytest.raises(RuntimeError) as raised:
        make_boxed_func(fx.symbolic_trace(lambda a, b: a @ b))([torch.ones(2), torch.ones(3)])
    assert "a @ b" in "".join(traceback.format_tb(raised.tb)[-1:])


def test_a_false_mark_is_not_boxed_and_keywords_reach_the_compiler():
    def add(a, b):
        return a + b

    add._boxed_call = False
    boxed = make_boxed_compiler(lambda gm, inputs, *, result: result)(None, [], result=add)
    assert (boxed([1, 2]), make_boxed_func(boxed)) == (3, boxed)
    with pytest.warns(UserWarning, match="not boxed"):
        assert call_func_at_runtime_with_args(add, (1, 2)) == [3]


def test_arguments_are_stolen_only_on_request_and_autocast_can_be_off():
    gm, inputs = aot_graphs(lambda x: x @ x, torch.ones(2, 2))["inference"]
    boxed = make_boxed_func(gm)
    with torch.autocast("cpu"):
        assert call_func_at_runtime_with_args(boxed, inputs)[0].dtype == torch.bfloat16
        assert len(inputs) == 1
        (result,) = call_func_at_runtime_with_args(boxed, inputs, steal_args=True, disable_amp=True)
        assert torch.is_autocast_enabled("cpu")
    assert (result.dtype, inputs) == (torch.float32, [])
    with pytest.raises(TypeError, match="needs a list"):
        call_func_at_runtime_with_args(boxed, (), steal_args=True)


def test_normalize_as_list():
    items = [1]
    assert aot_utils.normalize_as_list(items) is items
    assert [aot_utils.normalize_as_list(x) for x in ((1, 2), None, "ab")] == [
        [1, 2],
        [None],
        ["ab"],
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda", "xpu", "mps", "privateuseone"])
def test_autocast_states_of_every_device_type(device):
    device = torch._C._get_privateuse1_backend_name() if device == "privateuseone" else device
    before = aot_utils.get_autocast_states()
    torch.set_autocast_enabled(device, True)
    try:
        during = aot_utils.get_autocast_states()
    finally:
        torch.set_autocast_enabled(device, False)
    assert [name for name in before if before[name] != during[name]] == [device]
    assert (during[device].enabled, aot_utils.get_autocast_states()) == (True, before)
