"""Global settings, grad and autocast modes, and how a backend fits into `torch.compile`."""

from __future__ import annotations

import logging
import warnings

import torch
from torch import Tensor

from . import Compile, Rand, Seen, case


@case("modes")
def global_state(compile: Compile, rand: Rand) -> Seen:
    """The backend changes a global setting of torch and does not restore it."""

    def settings() -> list[object]:
        return [
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.is_autocast_enabled("cpu"),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
        ]

    y = compile(lambda x: x.sin() * 2)(rand(4, requires_grad=True))
    after_forward = settings()
    y.sum().backward()
    return {"settings after the forward": after_forward, "settings after the backward": settings()}


@case("modes")
def autocast(compile: Compile, rand: Rand) -> Seen:
    """The graph's casts are dropped, or autocast is applied to it a second time."""

    def f(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ w
        return x @ w, exact

    x, w = rand(4, 4) / 2, rand(4, 4) / 2
    with torch.autocast(x.device.type, torch.bfloat16):
        return {"results": compile(f)(x, w)}


@case("modes")
def autocast_off_in_backward(compile: Compile, rand: Rand) -> Seen:
    """The backward of a region that switches autocast off is traced under the outer one."""

    def f(x: Tensor, w: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x @ w

    x, w = rand(4, 8), rand(8, 4, requires_grad=True)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = compile(f)(x, w)
    y.backward(rand(4, 4))
    return {"result": y, "gradient": w.grad}


@case("modes")
def autocast_training(compile: Compile, rand: Rand) -> Seen:
    """The backward computes in another dtype than the forward saved."""

    def f(x: Tensor, w: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return x @ w

    w = rand(4, 4, requires_grad=True)
    y = compile(f)(rand(4, 4) / 2, w)
    (gradient,) = torch.autograd.grad(y.sum(), w)
    return {"result": y, "gradient's dtype": gradient.dtype, "gradient": gradient.bfloat16()}


@case("modes")
def no_grad(compile: Compile, rand: Rand) -> Seen:
    """Code that was compiled for one grad mode is used in the other."""
    f, x = compile(lambda x: x.cos() * 2), rand(4, requires_grad=True)
    with torch.no_grad():
        without = f(x).clone()
    return {"under no_grad": without, "then with grad": f(x)}


@case("modes")
def inference_mode(compile: Compile, rand: Rand) -> Seen:
    """A buffer that was made under inference_mode is used outside it, or the reverse."""
    f = compile(lambda x: x.cos() * 2)
    with torch.inference_mode():
        inside = f(rand(4)).clone()
    outside = f(rand(4))
    return {"inside": inside, "outside": outside, "is an inference tensor": outside.is_inference()}


@case("integration")
def graph_breaks(compile: Compile, rand: Rand) -> Seen:
    """One graph's compiled code is used for another."""

    def f(x: Tensor) -> Tensor:
        y = x.sin()
        print(end="")
        return y.exp() if y.sum() > -100 else y

    return {"result": compile(f, fullgraph=False)(rand(4))}


@case("integration")
def training_across_a_break(compile: Compile, rand: Rand) -> Seen:
    """The backward of one graph is paired with another's forward."""

    def f(x: Tensor) -> Tensor:
        y = x.sin()
        print(end="")
        return y.tanh()

    x = rand(4, requires_grad=True)
    compile(f, fullgraph=False)(x).sum().backward()
    return {"gradient": x.grad}


@case("integration")
def graphs_that_look_alike(compile: Compile, rand: Rand) -> Seen:
    """A cache's key leaves out a graph's constants or operators."""
    x = rand(4)
    return {
        "first": compile(lambda x: x * 2)(x).clone(),
        "another constant": compile(lambda x: x * 3)(x).clone(),
        "another operator": compile(lambda x: x + 3)(x).clone(),
    }


@case("integration")
def options(compile: Compile, rand: Rand) -> Seen:
    """The backend silently ignores options, so a user's typo goes unnoticed."""

    def f(x: Tensor) -> Tensor:
        return x + 1

    said: list[str] = []
    x, logger, handler = rand(4), logging.getLogger("torch._dynamo"), logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())  # type: ignore[method-assign]
    for listened in (logger, logging.root):
        listened.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled = compile(f, options={"no_such_option": True})
            y = compiled(x)
        said += [str(warning.message) for warning in caught]
    except Exception as error:
        if "no_such_option" not in str(error):
            raise
        compiled, y = f, compile(f)(x)
    finally:
        for listened in (logger, logging.root):
            listened.removeHandler(handler)
    noticed = compiled is f or any("no_such_option" in text for text in said)
    return {"result": y, "ideally an unknown option is noticed": noticed}
