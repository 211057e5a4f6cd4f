"""Under torch.func.grad, Dynamo ignores the backward of an autograd.Function applied to an input.

A straight-through estimator then passes no gradient. Reported as pytorch#193279.
"""

from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.round(x * 8) / 8

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def error(weights: Weights, x: Tensor, target: Tensor) -> Tensor:
    code = torch.tanh(x @ Quantize.apply(weights["encode"]))
    hidden = code + nn.functional.gelu(code @ weights["mix"])
    return nn.functional.mse_loss(hidden @ weights["decode"], target)


@torch.compile
def train_step(weights: Weights, x: Tensor, target: Tensor) -> tuple[Weights, Tensor]:
    gradients, loss = torch.func.grad_and_value(error)(weights, x, target)
    return {name: weight - 0.2 * gradients[name] for name, weight in weights.items()}, loss


def main() -> None:
    torch.manual_seed(0)
    shapes = {"encode": (8, 16), "mix": (16, 16), "decode": (16, 4)}
    weights = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    for step in range(3):
        x = torch.randn(12, 8)
        weights, loss = train_step(weights, x, x[:, :4].sin())
        print(f"step {step}: loss {loss:.5f}")


if __name__ == "__main__":
    main()
