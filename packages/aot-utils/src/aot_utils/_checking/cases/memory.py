"""Sizes, strides, aliases and mutation."""

from __future__ import annotations

import torch
from torch import Tensor

from . import Compile, Rand, Seen, case


@case("dynamic")
def sizes(compile: Compile, rand: Rand) -> Seen:
    """The sizes of the first call are compiled in."""
    f = compile(lambda x: x.reshape(-1).cos() / x.shape[0], dynamic=True)
    return {f"shape {shape}": f(rand(shape)).clone() for shape in ((3, 4), (5, 2), (2, 7), (3, 4))}


@case("dynamic")
def integers_in_and_out(compile: Compile, rand: Rand) -> Seen:
    """A symbolic integer is replaced by its example value."""
    f = compile(lambda x, n: (x[:n] * n, x.shape[0] + n), dynamic=True)
    results = ((n, f(rand(n + 4), n)) for n in (2, 3, 5))
    return {f"n = {n}": (y.clone(), size) for n, (y, size) in results}


@case("dynamic")
def backward(compile: Compile, rand: Rand) -> Seen:
    """The backward has the sizes of the first forward compiled in."""
    f, seen = compile(lambda x: x.sin().mean(0), dynamic=True), {}
    for rows in (3, 5, 8):
        x = rand(rows, 2, requires_grad=True)
        f(x).sum().backward()
        seen[f"gradient of {rows} rows"] = x.grad
    return seen


@case("dynamic")
def sizes_from_data(compile: Compile, rand: Rand) -> Seen:
    """The size of a result that depends on the data is compiled in."""
    f = compile(lambda x: x[x > 0] * 2)
    return {f"call {number}": f(rand(32)).clone() for number in range(1, 4)}


@case("dynamic")
def no_recompiles(compile: Compile, rand: Rand) -> Seen:
    """The backend calls `int()` on a symbolic size, which makes Dynamo compile again for each."""
    f = compile(lambda x: x * 2, dynamic=True)
    f(rand(3))
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            f(rand(5))
        once = True
    except RuntimeError as error:
        if "recompile" not in str(error):
            raise
        once = False
    return {"result": f(rand(7)), "ideally one compile serves all sizes": once}


@case("mutation")
def input(compile: Compile, rand: Rand) -> Seen:
    """The graph writes to a copy of its input."""
    f, x = compile(lambda x: x.mul_(2).sin()), rand(4)
    return {"results": [f(x).clone() for _ in range(3)], "input": x}


@case("mutation")
def non_contiguous_input(compile: Compile, rand: Rand) -> Seen:
    """Inputs are made contiguous, so the graph writes to a copy."""
    whole = rand(4, 6)
    return {"result": compile(lambda x: x.add_(1) * 2)(whole[:, ::2]), "the whole tensor": whole}


@case("mutation")
def part_of_an_input(compile: Compile, rand: Rand) -> Seen:
    """A write into a slice is lost, or moved before a read of the old values."""

    def f(cache: Tensor, row: Tensor) -> Tensor:
        before = cache.sum(0)
        cache[1] = row
        return before + cache.sum(0)

    cache = rand(3, 4)
    return {"result": compile(f)(cache, rand(4)), "input": cache}


@case("mutation")
def with_gradients(compile: Compile, rand: Rand) -> Seen:
    """A write to an input is lost in training, or the backward sees the values before it."""

    def f(x: Tensor, w: Tensor) -> Tensor:
        return x.mul_(3) * w

    x, w = rand(4), rand(4, requires_grad=True)
    compile(f)(x, w).sum().backward()
    return {"input": x, "gradient": w.grad}


@case("mutation")
def after_a_clone(compile: Compile, rand: Rand) -> Seen:
    """The backward reads an input in place of its clone, though the input has been written to."""

    def f(x: Tensor, w: Tensor) -> Tensor:
        y = x.clone() * w
        x.mul_(3)
        return y

    x, w = rand(4), rand(4, requires_grad=True)
    compile(f)(x, w).sum().backward()
    return {"input": x, "gradient": w.grad}


@case("mutation")
def inputs_left_alone(compile: Compile, rand: Rand) -> Seen:
    """An input's memory is reused for a result."""
    x = rand(4, 4)
    return {"result": compile(lambda x: (x + 1).relu())(x), "input": x}


@case("aliasing")
def view_of_an_input(compile: Compile, rand: Rand) -> Seen:
    """An output that is a view of an input comes back as a copy."""
    x = rand(3, 4)
    view, other = compile(lambda x: (x[1:].t(), x * 2))(x)
    view.add_(1)
    return {"other output": other, "the input after the view was changed": x}


@case("aliasing")
def views_of_one_result(compile: Compile, rand: Rand) -> Seen:
    """Outputs that are views of each other come back as copies."""

    def f(x: Tensor) -> tuple[Tensor, Tensor]:
        y = x * 2
        return y, y[1]

    whole, row = compile(f)(rand(3, 4))
    row.zero_()
    return {"the whole after its row was changed": whole}


@case("aliasing")
def overlapping_inputs(compile: Compile, rand: Rand) -> Seen:
    """Inputs that share memory are copied separately, so a write to one misses the other."""

    def f(a: Tensor, b: Tensor) -> Tensor:
        a.mul_(2)
        return b + 1

    x = rand(6)
    return {"result": compile(f)(x[:4], x[2:]), "the whole tensor": x}


@case("aliasing")
def same_input_twice(compile: Compile, rand: Rand) -> Seen:
    """Two inputs stay merged because they were one tensor in the first call."""
    f, x = compile(lambda a, b: a - 2 * b), rand(4)
    return {"one tensor": f(x, x).clone(), "two tensors": f(x, rand(4))}


@case("layouts")
def transposed(compile: Compile, rand: Rand) -> Seen:
    """An input's memory is read as if it were contiguous."""
    f = compile(lambda x: x * 2 + x.sum(0))
    return {"contiguous": f(rand(3, 3)).clone(), "transposed": f(rand(3, 3).t())}


@case("layouts")
def offset(compile: Compile, rand: Rand) -> Seen:
    """An input is read from the start of its storage, or assumed to be aligned."""
    f, x = compile(lambda x: x * 2), rand(40)
    return {f"offset {start}": f(x[start : start + 16]).clone() for start in (0, 1, 19)}


@case("layouts")
def expanded(compile: Compile, rand: Rand) -> Seen:
    """An input with a stride of 0 is read as if it were dense."""
    return {"result": compile(lambda x, y: x * y)(rand(1, 4).expand(3, 4), rand(3, 4))}


@case("layouts")
def zero_dimensions(compile: Compile, rand: Rand) -> Seen:
    """A 0-d tensor becomes a 1-d tensor, or a Python number."""
    return {"results": compile(lambda x, y: (x * 2, (x + y).sum()))(rand(()), rand(4))}


@case("layouts")
def empty(compile: Compile, rand: Rand) -> Seen:
    """A tensor with no elements is not expected."""
    return {"results": compile(lambda x: (x + 1, x.sum(0), x.t() @ x))(rand(0, 3))}


@case("layouts")
def channels_last(compile: Compile, rand: Rand) -> Seen:
    """Strides differ from eager's, so a later `view` fails or a copy is made."""
    x = rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    y = compile(lambda x: x.relu() + 1)(x)
    return {"result": y, "ideally the strides are eager's": y.stride()}
