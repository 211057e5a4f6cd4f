"""Values, dtypes and shapes."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from . import Compile, Rand, Seen, case


@case("values")
def arithmetic(compile: Compile, rand: Rand) -> Seen:
    """An operator, or its `alpha`, is computed wrongly."""

    def f(x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y, alpha=3) * (2 - x) / (y.abs() + 1)

    return {"result": compile(f)(rand(3, 4), rand(3, 4))}


@case("values")
def fresh_inputs(compile: Compile, rand: Rand) -> Seen:
    """A value of the first call is compiled in."""
    f = compile(lambda x, y: x * y + 1)
    return {f"call {number}": f(rand(4), rand(4)).clone() for number in range(1, 5)}


@case("values")
def refilled_input(compile: Compile, rand: Rand) -> Seen:
    """A result is reused because its input is the same object, or at the same address."""
    f, x = compile(lambda x: x * 2), rand(4)
    return {f"call {number}": f(x.copy_(rand(4))).clone() for number in range(1, 5)}


@case("values")
def changing_scalar(compile: Compile, rand: Rand) -> Seen:
    """A Python number that changes between calls is compiled in."""
    f = compile(lambda x, scale: x * scale)
    return {f"scale {scale}": f(rand(4), scale).clone() for scale in (0.5, 1.5, 2.5)}


@case("values")
def reductions(compile: Compile, rand: Rand) -> Seen:
    """A reduction's dimensions, `keepdim` or correction are lost."""

    def f(x: Tensor) -> tuple[Tensor, ...]:
        return x.sum(), x.mean(1, keepdim=True), x.amax((0, -1)), x.var(2), x.argmax(1)

    return {"results": compile(f)(rand(2, 3, 4))}


@case("values")
def promotion_and_broadcasting(compile: Compile, rand: Rand) -> Seen:
    """The runtime's own rules for mixed dtypes are used, and not torch's."""

    def f(x: Tensor, n: Tensor, d: Tensor) -> tuple[Tensor, ...]:
        return x + n, n / 2, x * d, n * 1.5

    return {"results": compile(f)(rand(3, 1), (rand(4) * 9).long(), rand(()).double())}


@case("values")
def nan_and_infinity(compile: Compile, rand: Rand) -> Seen:
    """Fast-math assumptions, such as that `x - x` is 0, or a maximum that drops NaN."""

    def f(x: Tensor) -> tuple[Tensor, ...]:
        return x - x, x.relu(), torch.maximum(x, -x), x.isnan(), 1 / x

    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 1.0], device=rand(0).device)
    return {"results": compile(f)(x)}


@case("values")
def indexing(compile: Compile, rand: Rand) -> Seen:
    """Negative indices, steps or repeated indices are mishandled."""

    def f(x: Tensor, index: Tensor) -> tuple[Tensor, ...]:
        return x[index] + 1, x[1::2, -3:] * 2, x.index_put((index,), x[:3], accumulate=True)

    x = rand(5, 4)
    return {"results": compile(f)(x, torch.tensor([-1, 2, 2], device=x.device))}


@case("values")
def convolution(compile: Compile, rand: Rand) -> Seen:
    """A convolution's stride, padding or groups are lost."""
    x = rand(1, 4, 7, 7)
    model = nn.Conv2d(4, 2, 3, stride=2, padding=1, groups=2).to(x.device).requires_grad_(False)
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN may round to TF32.
        return {"result": compile(lambda x: model(x).relu())(x)}


@case("values")
def attention(compile: Compile, rand: Rand) -> Seen:
    """Attention's mask or scale is lost."""

    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)

    return {"result": compile(f)(rand(1, 2, 4, 8), rand(1, 2, 4, 8), rand(1, 2, 4, 8))}


@case("dtypes")
def float64(compile: Compile, rand: Rand) -> Seen:
    """float64 values are computed in float32."""
    x = rand(64, dtype=torch.float64)
    return {"results": compile(lambda x: (x * x + x, (x / 3).exp()))(x)}


@case("dtypes")
def float32(compile: Compile, rand: Rand) -> Seen:
    """float32 values are computed in a 16-bit type."""
    x = rand(64).to(torch.float32)
    return {"results": compile(lambda x: (x * x + x, (x / 3).exp()))(x)}


@case("dtypes")
def float16(compile: Compile, rand: Rand) -> Seen:
    """float16 values are computed in bfloat16, or returned as float32."""
    x = rand(64).to(torch.float16)
    return {"results": compile(lambda x: (x * x + x, (x / 3).exp()))(x)}


@case("dtypes")
def bfloat16(compile: Compile, rand: Rand) -> Seen:
    """bfloat16 is computed in float16, which has less range, or returned as float32."""
    x = rand(64).bfloat16()
    return {"results": compile(lambda x: (x * x + x, x * 1e20))(x)}


@case("dtypes")
def complex64(compile: Compile, rand: Rand) -> Seen:
    """The imaginary part, or a conjugation, is lost."""
    x = rand(8, dtype=torch.complex64)
    return {"results": compile(lambda x: (x * x.conj() + x, x.abs()))(x)}


@case("dtypes")
def int64(compile: Compile, rand: Rand) -> Seen:
    """Integers go through floats or another width, or division rounds towards zero."""
    x = torch.tensor([2**60 + 1, -7, 9], dtype=torch.int64, device=rand(0).device)
    return {"results": compile(lambda x: (x * 3 + 1, x // 2, x % 5, x.sum()))(x)}


@case("dtypes")
def int32(compile: Compile, rand: Rand) -> Seen:
    """Integers go through floats or another width, or division rounds towards zero."""
    x = torch.tensor([2**28 + 1, -7, 9], dtype=torch.int32, device=rand(0).device)
    return {"results": compile(lambda x: (x * 3 + 1, x // 2, x % 5, x.sum()))(x)}


@case("dtypes")
def int16(compile: Compile, rand: Rand) -> Seen:
    """Integers go through floats or another width, or division rounds towards zero."""
    x = torch.tensor([9001, -7, 9], dtype=torch.int16, device=rand(0).device)
    return {"results": compile(lambda x: (x * 3 + 1, x // 2, x % 5, x.sum()))(x)}


@case("dtypes")
def int8(compile: Compile, rand: Rand) -> Seen:
    """Integers go through floats or another width, or division rounds towards zero."""
    x = torch.tensor([41, -7, 9], dtype=torch.int8, device=rand(0).device)
    return {"results": compile(lambda x: (x * 3 + 1, x // 2, x % 5, x.sum()))(x)}


@case("dtypes")
def uint8(compile: Compile, rand: Rand) -> Seen:
    """Bytes are treated as signed, or saturate where torch's wrap around."""
    x = torch.tensor([200, 7, 255], dtype=torch.uint8, device=rand(0).device)
    return {"results": compile(lambda x: (x * 3 + 1, x // 2, x % 5, x.sum()))(x)}


@case("dtypes")
def boolean(compile: Compile, rand: Rand) -> Seen:
    """Booleans are computed as integers, so that `True + True` is 2."""

    def f(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return a + b, ~a & b, a.sum(), torch.where(a, 1.0, -1.0)

    return {"results": compile(f)(rand(16) > 0, rand(16) > 0)}


@case("outputs")
def duplicates(compile: Compile, rand: Rand) -> Seen:
    """A value that is returned twice comes back once, or as two separate tensors."""

    def f(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y = x + 1
        return y, x * 2, y

    first, middle, again = compile(f)(rand(4))
    first.add_(1)
    return {"results": (first, middle, again)}


@case("outputs")
def equal_but_separate(compile: Compile, rand: Rand) -> Seen:
    """Two outputs with equal values share their memory."""
    first, second = compile(lambda x: (x + 1, x + 1))(rand(4))
    first.add_(1)
    return {"the other after one was changed": second}


@case("outputs")
def a_copy_of_an_input(compile: Compile, rand: Rand) -> Seen:
    """A clone, or an operator that changes nothing, is optimised into its input."""
    x = rand(4)
    for y in compile(lambda x: (x.clone(), x * 1, x + 0))(x):
        y.add_(1)
    return {"the input after the outputs were changed": x}


@case("outputs")
def an_input_itself(compile: Compile, rand: Rand) -> Seen:
    """An input that is returned, or saved for the backward, is dropped or copied."""
    x, w = rand(4), rand(4, requires_grad=True)
    same, y = compile(lambda x, w: (x.contiguous(), x * w))(x, w)
    y.sum().backward()
    return {"result": y, "gradient": w.grad, "is the input": same.data_ptr() == x.data_ptr()}


@case("non_tensors")
def none_and_numbers(compile: Compile, rand: Rand) -> Seen:
    """An output that is not a tensor is dropped, or turned into one."""

    def f(x: Tensor, w: Tensor) -> tuple[object, ...]:
        return None, x * w, 3, x.shape[0] * 2

    x, w = rand(5), rand(5, requires_grad=True)
    results = compile(f, dynamic=True)(x, w)
    results[1].sum().backward()
    return {"results": results, "gradient": w.grad}


@case("non_tensors")
def item(compile: Compile, rand: Rand) -> Seen:
    """A number that the graph reads from a tensor is compiled in, or returned as a tensor."""
    f = compile(lambda x: (x > 0).sum().item() + 1)
    return {"results": [f(rand(64)) for _ in range(3)]}


@case("non_tensors")
def no_outputs(compile: Compile, rand: Rand) -> Seen:
    """A graph that returns nothing is removed as dead code."""

    def f(x: Tensor) -> None:
        x.add_(1)

    x = rand(4)
    return {"result": compile(f)(x), "input": x}


@case("non_tensors")
def no_inputs(compile: Compile, rand: Rand) -> Seen:
    """A graph without inputs is folded into a constant, which is then returned by every call."""
    device = rand(0).device
    f = compile(lambda: torch.arange(4.0, device=device) * 2)
    f().add_(1)
    return {"second result": f()}
