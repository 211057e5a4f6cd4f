"""The checks of a running program, through `verify`, which runs them in this process."""

import copy
import pickle
import random
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from aoti_minifier import verify
from aoti_minifier._checks.cases import _by_value
from aoti_minifier._checks.compare import Comparison
from aoti_minifier._checks.schedule import Schedule

sys.path.append(str(Path(__file__).parent))
import faulty_backends

sys.path.pop()


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(8, 3)

    def forward(self, x):
        features = self.drop(self.norm(self.conv(x))).mean(2)
        return self.head(features.tanh())


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
        self.gate, self.experts = nn.Linear(16, 8), nn.Parameter(torch.randn(8, 16))

    def forward(self, x):
        x = self.attend(x + 0.1 * torch.randn_like(x))
        shares, chosen = self.gate(x).softmax(-1).topk(2)
        return (shares[..., None] * self.experts[chosen]).sum(-2) * x


def compiled(function, backend):
    return torch.compile(function, backend=getattr(faulty_backends, backend, backend))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (
            "wrong_value",
            r"accuracy failure in Net.forward \(test_verify.py:\d+\).* output 0 differs",
        ),
        ("wrong_gradient", "the gradient of self.conv.weight differs"),
        ("wrong_dtype", "is torch.float64, not torch.float32"),
        ("wrong_shape", r"has shape \[1, 5, 3\], not \[5, 3\]"),
        ("losing_writes", "afterwards self.norm"),
        ("failing_backward", "runtime failure .* ZeroDivisionError"),
        ("refusing", "compile failure .* ZeroDivisionError"),
    ],
)
def test_each_kind_of_fault_is_found_with_and_without_dropout(backend, message, dropout):
    with pytest.raises(AssertionError, match=message):
        verify(compiled(Net(dropout), backend), torch.randn(5, 4, 6))


def test_aliasing_is_compared_both_ways():
    with pytest.raises(AssertionError, match="is a copy, but shares memory with input 0"):
        verify(compiled(lambda x: x[1:], "copying_views"), torch.randn(3))
    returning_input = torch.compile(lambda x: x * 1, backend=lambda *_: lambda x: [x])
    with pytest.raises(AssertionError, match="shares memory with input 0, which it does not"):
        verify(returning_input, torch.randn(3))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_dropout_attention_and_routing_raise_no_alarm(precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = compiled(Routed().to(dtype), "aot_eager_decomp_partition")
    with torch.autocast("cpu", enabled=precision == "autocast"):
        said = verify(model, torch.randn(2, 6, 16, dtype=dtype))
    assert "1 of 1 call with gradients, with fixed draws" in said


def test_inductor_is_the_default_and_nothing_is_changed():
    model, x = Net(0.3), torch.randn(5, 4, 6)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    assert "1 inductor graph" in verify(model, x)
    torch.testing.assert_close(
        (model.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0
    )
    assert random.getstate() == before[2]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_float32_gradient_that_was_computed_in_bfloat16_is_no_rounding():
    def mixed(x, w, v):
        with torch.autocast("cpu", enabled=False):
            shares = (x @ w).softmax(-1)
        return shares * (x @ v).float()

    def lowering(module, inputs):
        def run(x, *weights):
            rounded = [w.clone() for w in weights]
            rounded[0].register_hook(lambda gradient: gradient.bfloat16().float())
            return module(x, *rounded)

        return run

    inputs = torch.randn(32, 16), *(torch.randn(16, 8, requires_grad=True) for _ in range(2))
    with torch.autocast("cpu"), pytest.raises(AssertionError, match=r"precision of torch.bfloat16"):
        verify(torch.compile(mixed, backend=lowering), *inputs)


def test_a_function_that_is_traced_differently_is_dynamos_fault():
    def scaled(x):
        return {"y": x * (3 if torch.compiler.is_compiling() else 2)}

    with pytest.raises(
        AssertionError, match=r"\(Dynamo\): result\['y'\] holds 3.0 where eager has 2"
    ):
        verify(compiled(scaled, "eager"), torch.ones(2))


def test_an_error_of_eager_mode_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match="channels"):
        verify(Net(), torch.randn(5, 3, 6))


def test_what_cannot_be_checked_gives_a_warning():
    with pytest.warns(UserWarning, match="the call has no graph"):
        verify(lambda n: n + 1, 1)


STEPS = {
    "sin": lambda x, w: x.sin(),
    "scale": lambda x, w: x * w,
    "flip": lambda x, w: x.t(),
    "drop": lambda x, w: nn.functional.dropout(x, 0.5),
    "noise": lambda x, w: x + torch.rand_like(x),
    "write": lambda x, w: (x + 1).mul_(2),
    "norm": lambda x, w: x.softmax(0) @ w,
}


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(list(STEPS)), max_size=4), st.integers(0, 4))
def test_a_fault_is_found_wherever_it_lies_and_only_then(names, place):
    steps = [STEPS[name] for name in names]
    steps.insert(place, lambda x, w: x.tanh())

    def chain(x, w):
        x = x * w
        for step in steps:
            x = step(x, w)
        return x

    torch.compiler.reset()
    inputs = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    assert "with gradients" in verify(compiled(chain, "aot_eager"), *inputs)
    with pytest.raises(AssertionError, match="the gradient of w"):
        verify(compiled(chain, "wrong_gradient"), *inputs)


def test_calls_are_checked_ever_more_rarely():
    schedule = Schedule()
    due = [call for call in range(1, 1100) if schedule.is_due(call, call == 100)]
    assert due == [1, 2, 4, 16, 64, 100, 256, 1024]
    decoding = Schedule()
    assert sum(decoding.is_due(call, call) for call in range(1, 1001)) == 32 + 4


def test_a_gradient_that_tracing_loses():
    def cut(x):
        return x.sin().detach() if torch.compiler.is_compiling() else x.sin()

    with pytest.raises(AssertionError, match=r"the gradient of args\[0\] is missing"):
        verify(compiled(cut, "eager"), torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("name", ["error", "skipped", "result"])
def test_tracing_is_checked_whatever_an_argument_is_called_and_beside_a_mask(name):
    def masked(x, **given):
        return x * (3 if given[name] > 1 and torch.compiler.is_compiling() else 2)

    x = torch.tensor([1.0, 2.0])
    assert "Dynamo's tracing" in verify(compiled(masked, "eager"), x, **{name: 1})
    with_mask = compiled(lambda **given: torch.cat([masked(x, **given), x - 1e4]), "eager")
    with pytest.raises(AssertionError, match=r"result holds 3.0 where eager has 2"):
        verify(with_mask, **{name: 2})


def test_rounding_in_large_results_excuses_no_fault_in_small_ones():
    def cancelling(x, big):
        return [(x + big) - big]

    comparison = Comparison(torch.fx.symbolic_trace(cancelling), lambda x, big: [x + 1e-2], "xb")
    large, small = torch.randn(64) * 10, torch.randn(64) / 100
    assert not comparison.run([large, torch.full((64,), 1e6)], nullcontext, backward=False)
    assert comparison.rounding
    assert comparison.run([small, torch.zeros(64)], nullcontext, backward=False)


def test_a_decorated_function_around_a_model_leaves_its_state():
    model, scale = Net(), np.float64(0.5)

    @torch.no_grad()
    @torch.compile(backend="aot_eager")
    def step(x):
        return model(x) * float(scale)

    assert "Dynamo's tracing, against" in verify(step, torch.randn(5, 4, 6))
    assert model.norm.num_batches_tracked == 0


def test_what_eager_mode_does_in_another_way_is_no_fault():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
    ).eval()
    padding = torch.tensor([[False, False, True]])
    with torch.no_grad():
        verify(compiled(encoder, "eager"), torch.randn(1, 3, 8), src_key_padding_mask=padding)
    noisy = compiled(lambda x: x + torch.from_numpy(np.random.randn(4)), "eager")
    with pytest.warns(UserWarning, match="numpy's random numbers"):
        verify(noisy, torch.ones(4))


def test_a_backend_without_a_name_is_saved_with_the_operators_that_it_holds():
    aten = torch.ops.aten
    table = {aten.tanh.default: aten.sin, torch.ops.higher_order.cond: aten}
    saved = _by_value(lambda gm, inputs: table)
    assert eval(saved, {"pickle": pickle})(None, None) == table
