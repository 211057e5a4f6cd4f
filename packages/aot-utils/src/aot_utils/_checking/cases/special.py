"""Graphs with more than plain operators."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._library.effects import EffectType

from . import Compile, Rand, Seen, case

heard: list[str] = []


@torch.library.custom_op("aot_utils_check::add_into", mutates_args=["total"])
def add_into(total: Tensor, x: Tensor) -> None:
    total.add_(x)


@torch.library.custom_op("aot_utils_check::say", mutates_args=())
def say(x: Tensor, word: str) -> None:
    heard.append(word)


say.register_fake(lambda x, word: None)
say.register_effect(EffectType.ORDERED)


@case("special")
def constants(compile: Compile, rand: Rand) -> Seen:
    """A tensor constant of the graph is lost, or changed by a call."""

    def f(x: Tensor) -> Tensor:
        return torch.tensor([1.0, 2.0, 3.0], device=x.device).add_(x)

    compiled = compile(f)
    return {"results": [compiled(rand(3)).clone() for _ in range(3)]}


@case("special")
def cond(compile: Compile, rand: Rand) -> Seen:
    """The branch that the first call took is compiled in."""
    f = compile(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    return {f"sign {sign}": f(sign * rand(4).abs()).clone() for sign in (1, -1)}


@case("special")
def mutating_custom_operator(compile: Compile, rand: Rand) -> Seen:
    """A custom operator's write is lost, or the operator is dropped as dead code."""

    def f(total: Tensor, x: Tensor) -> Tensor:
        add_into(total, x * 2)
        return x + 1

    total = rand(4)
    return {"result": compile(f)(total, rand(4)), "the tensor written to": total}


@case("special")
def order_of_effects(compile: Compile, rand: Rand) -> Seen:
    """Operators with side effects are dropped, reordered, or run only while compiling."""

    def f(x: Tensor) -> Tensor:
        y = x.sin()
        say(y, "first")
        say(x, "second")
        return y * 2

    heard.clear()
    compiled = compile(f)
    return {"results": [compiled(rand(4)).clone() for _ in range(3)], "effects": list(heard)}
