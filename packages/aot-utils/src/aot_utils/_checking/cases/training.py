"""Gradients, parameters, saved tensors and random numbers."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from . import Compile, Rand, Seen, case

saved: list[StorageWeakRef] = []
alive_at_the_end: list[int] = []


@torch.library.custom_op("aot_utils_check::count_alive", mutates_args=())
def count_alive(x: Tensor) -> Tensor:
    alive_at_the_end.append(len({storage.cdata for storage in saved if not storage.expired()}))
    return x.clone()


count_alive.register_fake(torch.empty_like)
count_alive.register_autograd(lambda _, gradient: count_alive(gradient))


@case("gradients")
def a_small_network(compile: Compile, rand: Rand) -> Seen:
    """The backward graph is computed wrongly, or gets its inputs in another order."""
    x = rand(4, 8, requires_grad=True)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2)).to(x.device)
    loss = compile(lambda x: model(x).square().mean())(x)
    loss.backward()
    return {"loss": loss, "gradients": [x.grad, *(p.grad for p in model.parameters())]}


@case("gradients")
def incoming_gradient(compile: Compile, rand: Rand) -> Seen:
    """The incoming gradient is assumed to be all ones, or contiguous."""
    f, x = compile(lambda x: x.sin() * 2), rand(3, 3, requires_grad=True)
    incoming = {
        "random": rand(3, 3),
        "transposed": rand(3, 3).t(),
        "expanded": rand(3).expand(3, 3),
    }
    return {name: torch.autograd.grad(f(x), x, g)[0].clone() for name, g in incoming.items()}


@case("gradients")
def none(compile: Compile, rand: Rand) -> Seen:
    """An input that has no gradient gets zeros, or another input's."""

    def f(a: Tensor, frozen: Tensor, cut: Tensor, b: Tensor) -> Tensor:
        return a * frozen + cut.detach() * b

    a, cut, b = (rand(4, requires_grad=True) for _ in range(3))
    compile(f)(a, rand(4), cut, b).sum().backward()
    return {"gradients": [a.grad, cut.grad, b.grad]}


@case("gradients")
def shared_and_accumulated(compile: Compile, rand: Rand) -> Seen:
    """Two gradients share their memory, or one is a buffer that the next backward overwrites."""
    f, a, b = (
        compile(lambda a, b: (a + b).sin()),
        rand(4, requires_grad=True),
        rand(4, requires_grad=True),
    )
    for _ in range(3):
        f(a, b).backward(rand(4))
    return {"gradients": [a.grad, b.grad]}


@case("gradients")
def backward_twice(compile: Compile, rand: Rand) -> Seen:
    """The backward overwrites a saved tensor, though the graph was retained."""
    x = rand(4, 4, requires_grad=True)
    y = compile(lambda x: (x @ x).sin())(x).sum()
    return {n: torch.autograd.grad(y, x, retain_graph=True)[0].clone() for n in ("first", "second")}


@case("state")
def batch_norm(compile: Compile, rand: Rand) -> Seen:
    """Updates of buffers are lost, or made on a copy."""
    device = rand(0).device
    norm = nn.BatchNorm1d(3).to(device)
    f = compile(lambda x: norm(x))
    results = [f(rand(8, 3)).clone() for _ in range(3)]
    return {"results": results, "buffers": list(norm.buffers())}


@case("state")
def parameter_updated(compile: Compile, rand: Rand) -> Seen:
    """Parameters are compiled in as constants."""
    x = rand(2, 4)
    layer = nn.Linear(4, 4).to(x.device)
    f, seen = compile(lambda x: layer(x)), {}
    with torch.no_grad():
        for step in range(4):
            seen[f"after {step} updates"] = f(x).clone()
            layer.weight.mul_(2)
    return seen


@case("state")
def parameter_replaced(compile: Compile, rand: Rand) -> Seen:
    """A parameter's address is compiled in."""
    x = rand(2, 4)
    layer = nn.Linear(4, 4).to(x.device)
    f = compile(lambda x: layer(x))
    with torch.no_grad():
        for _ in range(3):
            f(x)
        old, layer.weight.data = layer.weight.data, rand(4, 4)
        moved = f(x).clone()
        layer.weight = nn.Parameter(old * 3)
        return {"with new data": moved, "with a new parameter": f(x)}


@case("lifetimes")
def earlier_outputs(compile: Compile, rand: Rand) -> Seen:
    """Each call returns the same buffer, and so overwrites the earlier results."""
    f = compile(lambda x: x * 2)
    return {"results": [f(rand(4)) for _ in range(5)]}


@case("lifetimes")
def output_fed_back(compile: Compile, rand: Rand) -> Seen:
    """An input is overwritten while it is read, since it is the last call's output."""
    f, x = compile(lambda x: x.flip(0) + x * 2), rand(8)
    for _ in range(5):
        x = f(x)
    return {"result": x}


@case("lifetimes")
def forwards_before_a_backward(compile: Compile, rand: Rand) -> Seen:
    """A forward overwrites what an earlier one has saved."""
    f, w = compile(lambda x, w: (x @ w).sin().sum()), rand(4, 4, requires_grad=True)
    losses = [f(rand(4, 4), w).clone() for _ in range(4)]
    torch.stack(losses).sum().backward()
    return {"gradient": w.grad}


@case("warm_up")
def inputs(compile: Compile, rand: Rand) -> Seen:
    """A warm-up, or tracing, runs on the user's own tensors."""
    x = rand(4)
    return {"result": compile(lambda x: x.add_(1) * 2)(x), "input": x}


@case("warm_up")
def buffers_and_gradients(compile: Compile, rand: Rand) -> Seen:
    """A warm-up, or tracing, runs on the user's own module."""
    x = rand(8, 3)
    norm = nn.BatchNorm1d(3).to(x.device)
    compile(lambda x: norm(x))(x)
    return {"batches counted": norm.num_batches_tracked, "gradient": norm.weight.grad}


@case("warm_up")
def random_state(compile: Compile, rand: Rand) -> Seen:
    """A warm-up at the first call uses up random numbers."""
    f, x, after = compile(lambda x: x + torch.rand_like(x)), rand(4), []
    for _ in range(3):
        torch.manual_seed(1)
        f(x)
        after.append(torch.rand(4, device=x.device))
    return {"each call draws as much": all(torch.equal(after[0], other) for other in after)}


@case("random")
def fresh(compile: Compile, rand: Rand) -> Seen:
    """Random numbers, or their seed, are compiled in."""
    f, x = compile(lambda x: x + torch.rand_like(x)), rand(16)
    return {"different results in 5 calls": len({tuple(f(x).tolist()) for _ in range(5)})}


@case("random")
def seedable(compile: Compile, rand: Rand) -> Seen:
    """The backend has a generator of its own, which `torch.manual_seed` does not reach."""
    f, x, results = compile(lambda x: x + torch.rand_like(x)), rand(16), []
    for seed in (0, 1, 2, 1):
        torch.manual_seed(seed)
        results.append(f(x).tolist())
    return {
        "the same seed repeats": results[1] == results[3],
        "another differs": results[1] != results[2],
    }


@case("random")
def independent(compile: Compile, rand: Rand) -> Seen:
    """Two random operators are merged into one, or draw from the wrong range."""
    a, b = compile(lambda x: (torch.rand_like(x), torch.rand_like(x)))(rand(4096))
    uniform = abs(a.mean() - 0.5) < 0.05 and a.min() >= 0 and a.max() < 1
    return {"two draws differ": not torch.equal(a, b), "uniform": bool(uniform)}


@case("random")
def dropout_mask(compile: Compile, rand: Rand) -> Seen:
    """The backward draws its own mask."""
    f, same = compile(lambda x: nn.functional.dropout(x, 0.5)), []
    for _ in range(3):
        x = (rand(64).abs() + 1).requires_grad_()
        y = f(x)
        (gradient,) = torch.autograd.grad(y.sum(), x)
        same.append(torch.equal(gradient, (y != 0) * 2.0))
    return {"the forward's mask is the backward's": same}


@case("boxing")
def saved_tensors_released(compile: Compile, rand: Rand) -> Seen:
    """The compiled backward holds all its inputs until it ends. Return a boxed function that
    empties its list and drops each value after its last use.
    """

    def f(x: Tensor, w: Tensor) -> Tensor:
        x = count_alive(x)
        for _ in range(12):
            x = (x @ w).sin()
        return x.sum()

    def note(tensor: Tensor) -> Tensor:
        saved.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    saved.clear()
    x = rand(8, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = compile(f)(x, rand(8, 8) / 3)
    loss.backward()
    return {
        "gradient": x.grad,
        "ideally most are freed by the last operator": alive_at_the_end[-1] <= 6,
    }


@case("boxing")
def no_warning(compile: Compile, rand: Rand) -> Seen:
    """The compiler's result is not boxed; pass it through `make_boxed_func`."""
    x = rand(4, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*boxed")
        compile(lambda x: x.sin())(x).sum().backward()
    others = [warning for warning in caught if "boxed" not in str(warning.message)]
    for warning in others:
        warnings.warn(warning.message, stacklevel=1)
    return {"gradient": x.grad, "ideally torch does not warn": len(caught) == len(others)}
