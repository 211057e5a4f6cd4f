"""Inductor's C++ wrapper as the default on a CPU, and the direct call into it."""

import sys
import warnings

import pytest
import torch
from torch import nn
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from regional_inductor import RegionalWarning, region, report
from regional_inductor._torch.cpp_wrapper import SUPPORTED

pytestmark = pytest.mark.skipif(not SUPPORTED, reason="needs torch 2.13")

X = torch.linspace(-1, 1, 12).view(3, 4)


class Layer(nn.Module):
    def __init__(self, body=lambda self, x: self.linear(x)):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture
def stack(pair):
    def make(*body, **settings):
        model = nn.Sequential(*(Layer(*body) for _ in range(3)))
        return pair(model, **{"backend": "inductor", **settings})

    return make


def route(block, x):
    """Which of the C++ wrapper and AOTAutograd's layers a call goes through."""
    names = set()

    def note(frame, event, function):
        names.add(function.__name__ if event == "c_call" else frame.f_code.co_name)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        block(x)
    finally:
        sys.setprofile(before)
    steps = {"inductor_entry_cpp": "c++", "runtime_wrapper": "layers"}
    return {step for name, step in steps.items() if name in names}


def test_only_inference_goes_straight_to_the_cpp_wrapper(stack, same_gradients):
    model, eager = stack()
    with torch.no_grad():
        assert_close(model(X), eager(X))
        assert route(model[1], X) == {"c++"}
        with torch.autograd.profiler.profile():
            assert route(model[1], X) == {"c++", "layers"}
    for net in (model, eager):
        net(X).square().sum().backward()
    same_gradients(model, eager)
    assert route(model[0], X) == {"c++", "layers"}


def test_the_users_choice_of_wrapper_stands(stack):
    model, eager = stack(options={"cpp_wrapper": False})
    with torch.no_grad():
        assert_close(model(X), eager(X))
        assert route(model[1], X) == {"layers"}


@torch.library.custom_op("regional_test::shift", mutates_args=())
def shift(x: torch.Tensor, by: float, other: torch.Tensor | None) -> torch.Tensor:
    return x + by


shift.register_fake(lambda x, by, other: torch.empty_like(x))


def test_sizes_custom_operators_and_mutated_buffers(stack, compiles):
    def body(self, x):
        self.total.add_(x.sum(0))
        return shift(self.linear(x), 0.1, None) / x.shape[0]

    model, eager = stack(body, dynamic=True)
    with torch.no_grad():
        for rows in (3, 5, 3):
            x = torch.randn(rows, 4)
            assert_close(model(x), eager(x))
        assert_close(model.state_dict(), eager.state_dict())
    assert compiles(model) == [1]
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * model[1].total).sum()
    with torch.no_grad():
        assert route(model[1], X) == {"c++"}
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_that_is_a_view_of_an_input_keeps_the_layers(stack):
    model, eager = stack(lambda self, x: (self.linear(x), x[1:]))
    with torch.no_grad():
        for block, plain in zip(model, eager, strict=True):
            result = block(X)
            assert_close(result, plain(X))
            assert result[1]._base is X._base
        assert route(model[1], X) == {"c++", "layers"}


def test_autocast_keeps_the_layers(stack):
    def body(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.linear(x)

    model, eager = stack(body)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_close(model(X), eager(X))
        assert route(model[1], X) == {"c++", "layers"}


def test_an_operators_error_reaches_the_caller(stack):
    model, eager = stack(lambda self, x: torch.linalg.cholesky(x) @ self.linear.weight)
    with torch.no_grad():
        assert_close(model[0](torch.eye(4)), eager[0](torch.eye(4)))
        with pytest.raises(RuntimeError, match="not positive-definite"):
            model[1](-torch.eye(4))


def test_a_reentrant_checkpoint_draws_the_same_numbers_through_both_wrappers(stack):
    model, _ = stack(lambda self, x: x * torch.rand_like(x))
    result = x = torch.ones(3, 4, requires_grad=True)
    for block in model:
        result = checkpoint(block, result, use_reentrant=True)
    result.sum().backward()
    assert_close(x.grad, result)
    assert result.unique().numel() == 12


def test_forward_mode_tangents_are_kept(stack):
    def tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(X, X.cos()))).tangent

    model, eager = stack()
    marked = torch.compile(region(lambda x: x @ x.t()), backend="regional")
    # The region warns, except in torch 2.16, where Dynamo leaves the whole call eager.
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=RegionalWarning):
        model(X)
        assert_close(tangent(model), tangent(eager))
        assert_close(tangent(marked), tangent(lambda x: x @ x.t()))
    assert "forward-mode" in str(report(model))


def test_when_the_cpp_wrapper_fails_the_python_one_runs_with_a_warning(
    stack, compiles, monkeypatch
):
    def fail(*_):
        raise NotImplementedError("no such wrapper")

    monkeypatch.setattr(CppWrapperCpu, "generate", fail)
    model, eager = stack(lambda self, x: x @ self.linear.weight)
    with pytest.warns(RegionalWarning, match="no such wrapper"), torch.no_grad():
        assert_close(model(X), eager(X))
    assert compiles(model) == [1]
