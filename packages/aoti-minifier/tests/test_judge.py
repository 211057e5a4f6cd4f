"""What counts as a wrong result. The results are made here, so nothing is compiled."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from aoti_minifier._torch import harness
from aoti_minifier._torch.eager import Eager
from aoti_minifier._torch.judge import GRIDS, Judge


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def causes(model, x, compiled):
    model = model if isinstance(model, nn.Module) else Call(model)
    program = torch.export.export(model, (x,))
    with torch.no_grad():
        judge = Judge(program)
        results = harness.run_compiled(compiled, program, judge.eager.calls)
        return {mismatch.name: mismatch.cause for mismatch in judge.compare(results).wrong}


def changed(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[3] = value
    return tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("compiled", "cause"),
    [
        (lambda x: x.sin().double(), "dtype"),
        (lambda x: x.sin().flatten(), "shape"),
        (lambda x: changed(x.sin(), float("nan")), "nan"),
        (lambda x: changed(x.sin(), float("inf")), "nan"),
        (lambda x: x.sin() * 1.002, "values"),
        (lambda x: changed(x.sin(), x.sin().view(-1)[3] + 0.01), "values"),
    ],
)
def test_wrong_results(compiled, cause):
    assert causes(torch.sin, torch.randn(300, 300), compiled) == {"output 0": cause}


def test_one_wrong_integer():
    x = torch.arange(10**6, 10**6 + 500)
    assert causes(lambda x: x * 3, x, lambda x: changed(x * 3, 3 * 10**6 + 10))


def test_an_integer_from_whole_floats_must_be_exact():
    def count(x):
        return (x > 0).float().cumsum(0).long()

    assert causes(count, torch.randn(500), lambda x: changed(count(x), 9))


def test_an_input_that_is_mutated_or_is_not():
    assert causes(torch.sin, torch.rand(9), lambda x: x.sin_().clone()) == {"input 0": "values"}
    assert causes(lambda x: x.add_(1) * 2, torch.rand(9), lambda x: (x + 1) * 2) == {
        "input 0": "values"
    }


def test_a_buffer_that_is_not_updated_shows_in_the_second_call():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return x * self.calls.add_(1)

    model = Counter()
    assert causes(model, torch.rand(9), lambda x: x) == {"output 0 of the second call": "values"}
    assert model.calls == 0


class Total(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.total = kind(torch.ones(9))

    def forward(self, x):
        return self.total.view(3, 3).add_(x)


@pytest.mark.parametrize("kind", [nn.Buffer, lambda x: nn.Parameter(x, requires_grad=False)])
@pytest.mark.parametrize("returned", [torch.clone, torch.detach])
def test_an_output_that_is_the_state_is_judged_as_it_was_returned(kind, returned):
    model, twin = Total(kind), Total(kind)
    assert not causes(model, torch.rand(3, 3), lambda x: returned(twin(x)))
    assert model.total.eq(1).all()


def test_jit_inductor_leaves_the_state_from_which_the_judge_starts(monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, options: graph)
    program = torch.export.export(Total(nn.Buffer), (torch.rand(3, 3),))
    assert harness.attempt(lambda: program, {}, "inductor") is None
    assert program.state_dict["total"].eq(1).all()


def test_a_mask_of_huge_values_hides_no_error():
    def masked(x):
        return x.masked_fill(x < 1, torch.finfo(x.dtype).min)

    assert causes(masked, torch.randn(99), lambda x: masked(x).where(x < 1, x * 1.1))


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([torch.bfloat16, torch.float16]))
def test_keeping_more_precision_than_eager_is_no_failure(seed, dtype):
    def model(x):
        hidden = (x * 3).sin() * 5 + x
        hidden = hidden - hidden.mean(1, keepdim=True)
        return hidden.softmax(1), hidden.sum(), hidden.argmax(1), hidden.floor(), hidden > 0.3

    def fused(x):
        return [y.to(dtype) if y.is_floating_point() else y for y in model(x.float())]

    torch.manual_seed(seed)
    assert not causes(model, torch.randn(2 + seed % 50, 40).to(dtype), fused)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_coarse_rounding_is_just_coarser_than_the_dtype(dtype):
    eager = Eager(None, precise=True, grid=GRIDS[1])
    x = torch.randn(300, 300).to(dtype).t()
    error = (eager.rounded(x, dtype) / x - 1).nan_to_num().abs().max() / torch.finfo(dtype).eps
    assert 0.5 < error <= 4
    exact = torch.tensor([0, -3, 1001, torch.inf, -torch.inf, torch.nan]).to(dtype)
    kept = eager.rounded(exact, dtype)
    torch.testing.assert_close(kept, exact.double(), rtol=0, atol=0, equal_nan=True)


def test_a_real_error_in_bfloat16_is_still_one():
    x = torch.randn(50, 40, dtype=torch.bfloat16)
    assert causes(lambda x: x.exp().softmax(1), x, lambda x: x.exp().softmax(0))


def test_another_order_of_a_sum_that_cancels_is_no_failure():
    x = torch.randn(5000) * 1000
    x = torch.cat([x, -x])
    assert not causes(torch.sum, x, lambda x: x.cumsum(0).float()[4999] + x[5000:].flip(0).sum())


def test_random_outputs_are_not_compared_but_the_others_are():
    def model(x):
        noisy = x.clone()
        noisy[0].uniform_()
        return nn.functional.dropout(x).sum(), noisy, x.cos()

    x = torch.rand(9, 9)
    assert not causes(model, x, model)
    assert causes(model, x, lambda x: (*model(x)[:2], x)) == {"output 2": "values"}
    assert causes(model, x, lambda x: (x, *model(x)[1:])) == {"output 0": "shape"}
    assert causes(model, x, lambda x: (x.sum() * torch.nan, *model(x)[1:])) == {"output 0": "nan"}


def test_uninitialised_memory_is_not_compared():
    def model(x):
        out = torch.empty(2, 9)
        out[0] = x
        return out

    x = torch.rand(9)
    assert not causes(model, x, lambda x: torch.stack([x, x * torch.nan]))
    assert causes(model, x, lambda x: torch.stack([x + 1, x]))


def test_without_float64_the_dtype_sets_the_tolerance():
    def model(x):
        return x.view(torch.int32).view(torch.float32).exp()

    assert not causes(model, torch.rand(99), lambda x: x.exp() * 1.0003)
    assert causes(model, torch.rand(99), lambda x: x.exp() * 1.01)
