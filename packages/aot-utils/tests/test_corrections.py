"""Programs for which plain AOTAutograd differs from eager, and `make_backend` must not."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from aot_utils import make_backend

SETTINGS = {
    "plain": {},
    "recompute": {"recompute": True},
    "simple": {"recompute": True, "simple": True, "decompositions": "core"},
}


@pytest.fixture(params=SETTINGS)
def compile(request):
    backend = make_backend(lambda gm, _: gm, strict=True, **SETTINGS[request.param])
    return lambda function, **more: torch.compile(function, backend=backend, **more)


def island(x, w):
    with torch.autocast("cpu", enabled=False):
        return (x @ w).softmax(-1)


def gradient(function, forward_cast, backward_cast):
    torch.manual_seed(0)
    x, w, scale = torch.randn(8, 16), torch.randn(16, 4, requires_grad=True), torch.randn(8, 4)
    with torch.autocast("cpu", enabled=forward_cast):
        loss = (function(x, w) * scale).sum()
    with torch.autocast("cpu", enabled=backward_cast):
        loss.backward()
    return w.grad


@pytest.mark.parametrize(("forward", "backward"), [(True, False), (True, True), (False, True)])
def test_a_float32_region_has_a_float32_backward(compile, forward, backward):
    found = gradient(compile(island), forward, backward)
    torch.testing.assert_close(found, gradient(island, forward, False))
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"


def test_the_user_may_ask_for_a_backward_in_autocast():
    compiled = torch.compile(island, backend=make_backend(lambda gm, _: gm))
    with torch._functorch.config.patch(backward_pass_autocast=[{"device_type": "cpu"}]):
        torch.testing.assert_close(gradient(compiled, True, True), gradient(island, True, True))


def clone_then_write(x, w):
    y = x.clone() * w
    x.mul_(3)
    return y


def compute_then_write(x, w):
    y = (x[1:].t() + 1) * w[1:].t()
    x.mul_(3)
    return y


def write_then_use(x, w):
    x.add_(1)
    return x.sin() * w


def write_after_a_graph_break(x, w):
    y = x.t().clone() * w
    torch._dynamo.graph_break()
    x.mul_(3)
    return y


def write_after_a_checkpoint(x, w):
    y = checkpoint(lambda x: x.sin() * w, x + 1, use_reentrant=False)
    x.mul_(3)
    return y


def gradients_with_a_write(compile, function, make=lambda x: x):
    found = []
    for call in (function, compile(function)):
        x, w = make(torch.arange(9.0).view(3, 3)), make(torch.ones(3, 3)).requires_grad_()
        call(x, w).sum().backward()
        found.append((x, w.grad))
    return found


@pytest.mark.parametrize(
    "function",
    [
        clone_then_write,
        compute_then_write,
        write_then_use,
        write_after_a_graph_break,
        write_after_a_checkpoint,
    ],
)
def test_the_backward_sees_an_input_as_it_was_before_a_write(compile, function):
    torch.testing.assert_close(*gradients_with_a_write(compile, function))


@pytest.mark.parametrize("compile", ["recompute"], indirect=True)
def test_a_write_to_a_tensor_subclass_or_through_an_alias(compile):
    found = gradients_with_a_write(compile, write_then_use, lambda x: TwoTensor(x, x * 2))
    torch.testing.assert_close(*[(grad.a, grad.b) for _, grad in found])

    def step(x, alias, w):
        y = (x + 1) * w
        alias.mul_(3)
        return y

    x, w = torch.arange(4.0), torch.ones(3, requires_grad=True)
    compile(step)(x[:3], x[1:], w).sum().backward()
    assert (w.grad.tolist(), x.tolist()) == ([1, 2, 3], [0, 3, 6, 9])


@pytest.mark.parametrize("training", [False, True])
def test_one_hot_refuses_a_class_out_of_range(compile, training):
    compiled = compile(lambda classes, w: functional.one_hot(classes, num_classes=3) * w)
    w = torch.ones(3, requires_grad=training)
    assert compiled(torch.tensor([0, 2]), w).tolist() == [[1, 0, 0], [0, 0, 1]]
    for wrong in (3, -1):
        with pytest.raises(RuntimeError, match="Class values"):
            compiled(torch.tensor([0, wrong]), w)


def test_floats_that_change_between_calls(compile):
    class Block(nn.Module):
        def forward(self, x, scale):
            return functional.leaky_relu(x, self.limit).clamp(max=self.limit) + x * scale

    block = Block()
    compiled = compile(block)
    for block.limit, scale in [(0.1, 2.0), (0.2, 3.0), (0.4, 3.0), (0.4, 5.0), (0.1, 0.5)]:
        x = torch.randn(8, requires_grad=True)
        results = [call(x, scale) for call in (compiled, block)]
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])


MASK = torch.tensor([[True, False, True, True, False], [False] * 5, [True] * 5])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (4, {}),
        (4, {"is_causal": True, "scale": 0.3}),
        (4, {"attn_mask": MASK}),
        (2, {"enable_gqa": True}),
    ],
    ids=["plain", "causal", "masked", "grouped"],
)
def test_the_gradients_of_decomposed_attention(heads, options, dynamic):
    def f(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

    shapes = (2, 4, 3, 8), (2, heads, 5, 8), (2, heads, 5, 8)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    backend = make_backend(lambda gm, _: gm, decompositions="core", strict=True)
    compiled, incoming = torch.compile(f, backend=backend, dynamic=dynamic), torch.randn(shapes[0])
    torch.testing.assert_close(
        *(torch.autograd.grad(g(*inputs), inputs, incoming) for g in (compiled, f))
    )
